"""A model that decodes one token at a time, under a bias, over a preallocated cache."""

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

from lapa2_ext.control.boosts import Boosts
from lapa2_ext.hf import models
from lapa2_ext.hf.attention import STEP, Step
from lapa2_ext.hf.soft import Placed, planting_cache


def obstacle(model: Any) -> str | None:
    """Why a Decoder cannot drive this model, or None if it can."""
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


def length_obstacle(model: Any, slots: int) -> str | None:
    """LongRoPE changes every key's rotation at one length, and Phi-3 then rebuilds its cache."""
    config = models.text_config(model)
    rope = getattr(config, "rope_parameters", None) or {}
    switch = rope.get("original_max_position_embeddings")
    if rope.get("rope_type") == "longrope" and switch and slots > switch:
        return f"the model changes its position encoding after {switch} tokens"
    return None


class Decoder:
    """Use it inside `patches.our_attention`, and with no gradient.

    All that changes between steps lives in tensors that keep their addresses, so `step` compiles
    once and can be replayed as a graph.
    """

    def __init__(
        self,
        model: Any,
        real: Tensor,
        boosts: Boosts,
        layers: tuple[int, ...] | None,
        copies: int,
        new_tokens: int,
    ) -> None:
        """`real` is bool [prompts, width], False on padding. Each prompt becomes `copies` rows."""
        self._model, self._layers = models.base_of(model), layers
        self._layer_count = models.text_config(model).num_hidden_layers
        self._real, self._copies = real, copies
        self._boosts = boosts.repeat(copies)
        # The last new token is never fed back. The causal mask hides the slots still to come.
        mask = torch.nn.functional.pad(real, (0, new_tokens - 1), value=True)
        self._mask = mask.repeat_interleave(copies, dim=0)
        self._generated = real.new_zeros(1, dtype=torch.long)
        self._cache = Cache(layers=[])
        self.tokens = real.new_zeros(len(self._mask), dtype=torch.long)  # the next step's input
        self.live = real.new_ones(len(self._mask))  # the other rows read no key

    def prefill(self, ids: Tensor, soft: Sequence[Placed]) -> Tensor:
        """Read each prompt once, unbiased. Returns the first logits of all its rows."""
        real, cache = self._real, planting_cache(soft)
        end = real.new_full((len(real),), real.shape[1], dtype=torch.int32)
        step = Step(self._boosts.spans, None, end, self._layers, False, wants_weights=False)
        logits = self._forward(ids, real, (real.cumsum(dim=1) - 1).clamp(min=0), cache, step)
        step.require_used(type(self._model).__name__)
        while cache.layers:  # one at a time, so that no more than a layer is held twice
            prompt, layer = cache.layers.pop(0), StaticLayer(self._mask.shape[1])
            if prompt.is_initialized:
                layer.update(self._copied(prompt.keys), self._copied(prompt.values))
            self._cache.layers.append(layer)
        return self._copied(logits)

    def step(self) -> Tensor:
        """Feed `tokens`, and return the next logits, [rows, vocabulary]."""
        generated, boosts = self._generated.add_(1), self._boosts
        step = Step(
            spans=boosts.spans,
            bias=boosts.bias(generated),
            end=((self._real.shape[1] + generated) * self.live).int(),
            layers=self._layers,
            decoding=True,
            wants_weights=False,
            feedback=boosts.feedback(generated),
            layer_count=self._layer_count,
        )
        positions = boosts.prompt_length + generated - 1
        return self._forward(
            self.tokens[:, None], self._mask, positions[:, None], self._cache, step
        )

    def _copied(self, tensor: Tensor) -> Tensor:
        return tensor if self._copies == 1 else tensor.repeat_interleave(self._copies, dim=0)

    def _forward(
        self, ids: Tensor, mask: Tensor, positions: Tensor, cache: Cache, step: Step
    ) -> Tensor:
        options = {models.CACHE: cache, STEP: step, "use_cache": True, "return_dict": True}
        if ids.shape[1] > 1 and self._model._supports_logits_to_keep():
            options["logits_to_keep"] = 1
        out = self._model(input_ids=ids, attention_mask=mask, position_ids=positions, **options)
        logits: Tensor = out.logits[:, -1]
        return logits.to(ids.device, torch.float32)
