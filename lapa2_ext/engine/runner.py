"""The model runner: one forward pass over some rows, under their bias."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from lapa2_ext.attention.layers import Layers
from lapa2_ext.attention.share_recorder import ShareRecorder
from lapa2_ext.control.guidance import guided
from lapa2_ext.engine import tape
from lapa2_ext.engine.block_manager import Row
from lapa2_ext.engine.decode_batch import DecodeBatch, block_table
from lapa2_ext.engine.kv_cache import BLOCK_SIZE, DecodeCache, KVCache, PrefillCache
from lapa2_ext.engine.replay import Replayed
from lapa2_ext.engine.sequence import left_padded
from lapa2_ext.hf import guidance, models, patches
from lapa2_ext.hf.context import CONTEXT, ForwardContext, holding
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.tables import span_table
from lapa2_ext.hf.trace import Trace
from lapa2_ext.hf.windows import WindowWarning

_MOST_GRAPHS = 16

_Step = tuple[DecodeBatch, Callable[[], Tensor]]


class ModelRunner:
    """Use it inside `patches.our_attention`, with no gradient, on rows that have their blocks."""

    def __init__(self, model: Model, layers: Layers, options: dict[str, Any]) -> None:
        self.model, self._layers, self._device = (
            models.base_of(model),
            layers,
            models.device_of(model),
        )
        self.cache = KVCache()
        self.is_pageable = True  # until a prefill shows otherwise
        self._window_warning = WindowWarning(model)
        self._compiled: Callable[..., Tensor] | None = None
        self._captures = self._tapes = False
        if not models.generation_setting(model, options, "disable_compile"):
            self._captures, self._tapes = can_capture(model), self._device.type == "cpu"
            if (config := options.get("compile_config")) is not None:
                # Not its `mode`, whose default would capture graphs of its own.
                chosen = {x: getattr(config, x) for x in ("fullgraph", "dynamic", "backend")}
                self._compiled = torch.compile(ModelRunner.step, options=config.options, **chosen)
        self._steps: dict[tuple[Row, ...], _Step] = {}
        self._graphs = collections.deque[_Step](maxlen=_MOST_GRAPHS)
        self._most_rows = self._blocks = 0

    def prefill(self, rows: list[Row], recorder: ShareRecorder | None = None) -> Tensor:
        """Reads what each row lacks. Returns the last logits, [rows, some, vocabulary]."""
        ids, mask = left_padded([row.tokens for row in rows], self._device)
        requests, computed = [row.request for row in rows], [row.computed for row in rows]
        queries, width = max(len(row.tokens) - row.computed for row in rows), ids.shape[1]
        blocks, soft = block_table(rows, self._device), [request.soft for request in requests]
        cache = PrefillCache(self.cache, blocks, mask, computed, queries, soft)
        table, kv_len = (
            span_table(self.model, requests, mask, self._layers),
            blocks.new_full([len(rows)], width),
        )
        in_prompt = all(len(row.tokens) <= row.request.length for row in rows)
        metadata = table.metadata(kv_len, queries, decoding=False, in_prompt=in_prompt, end=width)
        metadata = dataclasses.replace(metadata, recorder=recorder)
        context = ForwardContext.of(table, metadata, is_from_cache=cache.has_returned)
        positions, count = (mask.cumsum(dim=1) - 1).clamp(min=0), max(row.logits for row in rows)
        last = {"logits_to_keep": count} if self.model._supports_logits_to_keep() else {}
        with guidance.guiding(self.model) if table.is_guided else contextlib.nullcontext():
            logits = self._forward(
                ids[:, -queries:], mask, positions[:, -queries:], cache, context, **last
            )
        context.trace.require_used(type(self.model).__name__, table)
        self.is_pageable &= context.trace.is_pageable
        if not in_prompt:
            self._window_warning.check(table, kv_len)
        return logits[:, -count:]

    def decode(self, batches: list[list[Row]]) -> list[Tensor]:
        """Feeds each row its last token. Returns each batch's logits, [rows, vocabulary]."""
        if self._blocks != self.cache.blocks:  # the cache has moved
            self._blocks, self._steps = self.cache.blocks, {}
            self._graphs.clear()
        steps, self._steps, logits = self._steps, {}, []
        for rows in batches:
            batch, step = steps.get((*rows,)) or self._step_for(rows, is_alone=len(batches) == 1)
            self._steps[*rows] = batch, step
            batch.feed(rows)
            self._window_warning.check(batch.table, batch.inputs[1, :, 0] + 1)
            logits.append(step()[: len(rows)])
        return logits

    def step(self, batch: DecodeBatch) -> Tensor:
        """It reads all that changes from tensors, so it compiles once and replays as a graph."""
        (ids, positions, live), table, blocks = batch.inputs, batch.table, batch.pages.block_table
        cache = DecodeCache(self.cache, blocks, positions, live.bool(), self.is_pageable)
        kv_len, pages = (
            ((positions + 1) * live)[:, 0].int(),
            batch.pages if self.is_pageable else None,
        )
        mask = ids.new_ones(len(ids), blocks.shape[1] * BLOCK_SIZE, dtype=torch.bool)
        metadata = table.metadata(kv_len, pages=pages)
        masked = table.span_masked(kv_len, pages=pages) if table.is_guided else None
        context = ForwardContext(metadata, Trace(), span_masked=masked)
        if masked is None:
            return self._forward(ids, mask, positions, cache, context)[:, 0].float()
        # Each token is fed again as its span-masked query, so the weights are read once.
        both = self._forward(ids.repeat(1, 2), mask, positions.repeat(1, 2), cache, context)
        return guided(both[:, 0], both[:, 1], table.guidance[:, None])

    def forget_steps(self) -> None:
        """They refer to the runner, and would keep its memory until a garbage collection."""
        self._steps.clear()
        self._graphs.clear()

    def _step_for(self, rows: list[Row], is_alone: bool) -> _Step:
        """For a graph, the rows are padded to a power of two, or to the most that there were."""
        if not (is_alone and (self._captures or self._compiled)):
            batch = DecodeBatch.of(self.model, self._layers, rows)
            eager = functools.partial(self._run, ModelRunner.step, batch)
            is_taped = self._tapes and tape.suits(rows, batch.table.schedules)
            return batch, tape.Taped(eager, self.model) if is_taped else eager
        self._most_rows = max(self._most_rows, len(rows))
        size = min(1 << (len(rows) - 1).bit_length(), self._most_rows)
        batch = DecodeBatch.of(self.model, self._layers, rows, size)
        if known := next((x for x in self._graphs if x[0].take_over(batch)), None):
            return known
        step: Callable[[], Tensor] = functools.partial(
            self._run, self._compiled or ModelRunner.step, batch
        )
        if self._captures:
            step = Replayed(
                step, functools.partial(self._run, ModelRunner.step, batch), self._device
            )
        self._graphs.append((batch, step))
        return batch, step

    def _run(self, step: Callable[..., Tensor], batch: DecodeBatch) -> Tensor:
        with patches.tuned_for_decoding(self.model):
            return step(self, batch)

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
            out = self.model(input_ids=ids, attention_mask=mask, position_ids=positions, **options)
        logits: Tensor = out.logits
        return logits.to(ids.device)


def can_capture(model: Model) -> bool:
    device = models.device_of(model)
    return device.type == "cuda" and all(weight.device == device for weight in model.parameters())
