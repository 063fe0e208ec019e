"""The model runner: a prefill, then decode steps over a preallocated KV cache, under a bias."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticLayer,
)

from lapa2_ext.attention.table import SpanTable
from lapa2_ext.control.guidance import guided
from lapa2_ext.hf import guidance, models
from lapa2_ext.hf.attention import CONTEXT, ForwardContext
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.soft import Placed, planting_cache


def obstacle(model: Model) -> str | None:
    """Why a ModelRunner cannot drive this model, or None if it can."""
    base, config = models.base_of(model), models.text_config(model)
    name, adapter = type(base).__name__, getattr(model, "active_peft_config", None)
    if not (models.uses_attention_interface(base) and base.is_backend_compatible()):
        return f"{name} does not support custom attention functions"
    if "position_ids" not in inspect.signature(base.forward).parameters:
        return f"{name} takes no position_ids"
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    if getattr(base, "_is_stateful", False) or kinds - {DynamicLayer, DynamicSlidingWindowLayer}:
        return f"{name} keeps a state beyond keys and values"
    if adapter and (
        adapter.is_prompt_learning
        or adapter.peft_type == "XLORA"
        or getattr(adapter, "alora_invocation_tokens", None)
    ):
        return "its PEFT adapter prepares each pass itself"
    return None


def require_guidable(model: Model) -> None:
    """A shadow needs what a ModelRunner does: a pass that depends on keys and values alone."""
    if reason := obstacle(model):
        raise ValueError(f"guidance cannot run, because {reason}")


def length_obstacle(model: Model, slots: int) -> str | None:
    """LongRoPE changes every key's rotation at one length, and Phi-3 then rebuilds its cache."""
    config = models.text_config(model)
    rope = getattr(config, "rope_parameters", None) or {}
    switch = rope.get("original_max_position_embeddings")
    if rope.get("rope_type") == "longrope" and switch and slots > switch:
        return f"the model changes its position encoding after {switch} tokens"
    return None


class ModelRunner:
    """Use it inside `patches.our_attention`, and with no gradient.

    All that changes between steps lives in tensors that keep their addresses, so `step` compiles
    once and can be replayed as a graph.
    """

    def __init__(
        self,
        model: Model,
        real: Tensor,
        table: SpanTable,
        copies: int,
        new_tokens: int,
    ) -> None:
        """`real` is bool [prompts, width], False on padding. Each prompt becomes `copies` rows."""
        self._model, self._real, self._copies = models.base_of(model), real, copies
        self._prompt_table, self._table = table, table.repeat(copies)
        # The last new token is never fed back. The causal mask hides the slots still to come.
        mask = torch.nn.functional.pad(real, (0, new_tokens - 1), value=True)
        self._mask = mask.repeat_interleave(copies, dim=0)
        self._generated = real.new_zeros(1, dtype=torch.long)
        self._cache = Cache(layers=[])
        self.tokens = real.new_zeros(len(self._mask), dtype=torch.long)  # the next step's input
        self.live = real.new_ones(len(self._mask))  # the other rows read no key

    def prefill(self, ids: Tensor, soft: Sequence[Placed]) -> Tensor:
        """Read each prompt once. Returns the first logits of all its rows."""
        real, cache = self._real, planting_cache(soft)
        end = real.new_full((len(real),), real.shape[1], dtype=torch.int32)
        table, positions = self._prompt_table, (real.cumsum(dim=1) - 1).clamp(min=0)
        metadata = table.metadata(end, real.shape[1], decoding=False, in_prompt=True)
        context = ForwardContext(metadata, guidance=table)
        last = {"logits_to_keep": 1} if self._model._supports_logits_to_keep() else {}
        with guidance.guiding(self._model) if table.is_guided else contextlib.nullcontext():
            logits = self._forward(ids, real, positions, cache, context, **last)[:, -1].float()
        kind = guidance.FirstOfTwoLayer if table.is_guided else StaticLayer
        context.require_used(type(self._model).__name__)
        while cache.layers:  # one at a time, so that no more than a layer is held twice
            prompt, layer = cache.layers.pop(0), kind(self._mask.shape[1])
            if prompt.is_initialized:
                layer.update(self._copied(prompt.keys), self._copied(prompt.values))
            self._cache.layers.append(layer)
        return self._copied(logits)

    def step(self) -> Tensor:
        """Feed `tokens`, and return the next logits, [rows, vocabulary]."""
        generated = self._generated.add_(1)
        kv_len = ((self._real.shape[1] + generated) * self.live).int()
        table, ids = self._table, self.tokens[:, None]
        context = ForwardContext(table.metadata(kv_len))
        positions = table.lengths[:, -1:] + generated - 1
        if not table.is_guided:
            return self._forward(ids, self._mask, positions, self._cache, context)[:, 0].float()
        context.shadow, ids, positions = (
            table.shadow(kv_len),
            ids.repeat(1, 2),
            positions.repeat(1, 2),
        )
        logits, blind = self._forward(ids, self._mask, positions, self._cache, context).unbind(
            dim=1
        )
        return guided(logits, blind, table.guidance[:, None])

    def _copied(self, tensor: Tensor) -> Tensor:
        return tensor if self._copies == 1 else tensor.repeat_interleave(self._copies, dim=0)

    def _forward(
        self,
        ids: Tensor,
        mask: Tensor,
        positions: Tensor,
        cache: Cache,
        context: ForwardContext,
        **options: Any,
    ) -> Tensor:
        options |= {models.CACHE: cache, CONTEXT: context, "use_cache": True, "return_dict": True}
        out = self._model(input_ids=ids, attention_mask=mask, position_ids=positions, **options)
        logits: Tensor = out.logits
        return logits.to(ids.device)
