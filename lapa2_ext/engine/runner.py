"""The model runner: a prefill, then decode steps over a preallocated KV cache, under a bias."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache

from lapa2_ext.attention.metadata import with_tensors
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.control.guidance import guided
from lapa2_ext.engine import kv_cache
from lapa2_ext.hf import guidance, models
from lapa2_ext.hf.context import CONTEXT, ForwardContext, holding
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.soft import Placed, planting_cache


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
        # The last new token is never fed back, but a mask may reach to the last shadow's slot.
        self._slots = real.shape[1] + new_tokens - 1 + table.is_guided
        self._prefix: Cache | None = None
        self._generated = real.new_zeros(1, dtype=torch.long)
        self.live = real.new_ones(len(real) * copies)  # the other rows read no key
        self.tokens = torch.zeros_like(self.live, dtype=torch.long)  # the next step's input

    def read_prefix(self, ids: Tensor) -> bool:
        """Read these first tokens of every prompt, [1, length], once for all. They must be biased
        alike in each. False if the model cannot share them, and this runner is then of no use."""
        table, cache = with_tensors(self._prompt_table, lambda x: x[:1]), DynamicCache()
        context = self._prompt_context(table, ids.shape[1], ids.shape[1])
        context.shareable, real = cache, torch.ones_like(ids, dtype=torch.bool)
        self._last_logits(ids, real, cache, context)
        self._prefix = context.shareable
        return self._prefix is not None

    def prefill(self, ids: Tensor, soft: Sequence[Placed]) -> Tensor:
        """Read each prompt once. Returns the first logits of all its rows."""
        real, table, prefix = self._real, self._prompt_table, self._prefix
        common = prefix.get_seq_length() if prefix is not None else 0
        cache = planting_cache(soft) if prefix is None else kv_cache.after(prefix)
        context = self._prompt_context(table, real.shape[1], real.shape[1] - common, table)
        context.shareable = cache if prefix is None else None
        with guidance.guiding(self._model) if table.is_guided else contextlib.nullcontext():
            logits = self._last_logits(ids[:, common:], real, cache, context)

        is_shareable, self._prefix = prefix is not None or context.shareable is not None, None
        layout = kv_cache.layout_for(cache, real, self._copies, common, self._slots, is_shareable)
        self._cache = kv_cache.DecodeCache(layout, cache)
        # The causal mask hides the slots still to come.
        mask = torch.nn.functional.pad(real, (0, layout.slots - real.shape[1]), value=True)
        self._mask = mask.repeat_interleave(self._copies, dim=0)
        return logits.repeat_interleave(self._copies, dim=0)

    def step(self) -> Tensor:
        """Feed `tokens`, and return the next logits, [rows, vocabulary]."""
        generated = self._generated.add_(1)
        end = self._real.shape[1] + generated
        kv_len, pages = (end * self.live).int(), self._cache.begin_step(end)
        table, ids = self._table, self.tokens[:, None]
        context = ForwardContext(table.metadata(kv_len, pages=pages))
        positions = table.lengths[:, -1:] + generated - 1
        if not table.is_guided:
            return self._forward(ids, self._mask, positions, self._cache, context)[:, 0].float()
        # Each token is fed twice, the second time as its shadow, so the weights are read once.
        context.shadow = table.shadow(kv_len, pages=pages)
        ids, positions = ids.repeat(1, 2), positions.repeat(1, 2)
        both = self._forward(ids, self._mask, positions, self._cache, context)
        return guided(both[:, 0], both[:, 1], table.guidance[:, None])

    @staticmethod
    def _prompt_context(
        table: SpanTable, end: int, queries: int, guides: SpanTable | None = None
    ) -> ForwardContext:
        kv_len = table.slots.new_full((len(table.slots),), end)
        metadata = table.metadata(kv_len, queries, decoding=False, in_prompt=True, end=end)
        return ForwardContext(metadata, guidance=guides)

    def _last_logits(
        self, ids: Tensor, real: Tensor, cache: Cache, context: ForwardContext
    ) -> Tensor:
        """`ids` fill the last slots of `real`."""
        positions = (real.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        last = {"logits_to_keep": 1} if self._model._supports_logits_to_keep() else {}
        logits = self._forward(ids, real, positions, cache, context, **last)[:, -1].float()
        context.require_used(type(self._model).__name__, self._table)
        return logits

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
        with holding(context):
            out = self._model(input_ids=ids, attention_mask=mask, position_ids=positions, **options)
        logits: Tensor = out.logits
        return logits.to(ids.device)
