"""The passes over a prompt and its reply: with steering, without, and with each part hidden."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from lapa2_ext.attention.gauge import Gauge
from lapa2_ext.control.schedules import Constant
from lapa2_ext.control.spans import TokenSpan
from lapa2_ext.engine.engine import Engine
from lapa2_ext.engine.score import forced_logits
from lapa2_ext.hf import support
from lapa2_ext.prompts.requests import Request

_NO_BIAS = Constant(0, prefill=True)


class Measured(NamedTuple):
    logprob: float
    shares: Tensor  # [parts, reply's tokens]
    bias: Tensor  # [layers, parts], as means over a part's tokens
    log_gain: Tensor  # the same


class Passes:
    """The first pass keeps its KV cache. Each later one starts where its keys begin to differ."""

    def __init__(self, engine: Engine, request: Request, reply: list[int]) -> None:
        self._engine, self._request, self._reply = engine, request, reply
        model, slots = engine.model, request.length + len(reply)
        obstacle = request.soft or support.obstacle(model) or support.length_obstacle(model, slots)
        self._cache = None if obstacle else DynamicCache()

    def tokens_read(self, first: int) -> int:
        """By a pass that may start at this position."""
        return self._request.length + len(self._reply) - self._start(first)

    def steered(self, parts: Sequence[range]) -> Measured:
        """It must come first."""
        return self._measured(self._request, parts, self._cache)

    @property
    def first_steered(self) -> int:
        return self._request.steered_alike(dataclasses.replace(self._request, spans=()))

    def unsteered(self, parts: Sequence[range]) -> Measured:
        plain = dataclasses.replace(self._request, spans=())
        return self._measured(plain, parts, self._cache_before(self.first_steered))

    def logprob_without(self, part: range) -> float:
        """The part's own keys are stale, but no query sees them."""
        cache = self._cache_before(part.stop)
        return self._logprob(self._request, [part], Gauge(1, hides=True), cache)

    def _measured(
        self, request: Request, parts: Sequence[range], cache: DynamicCache | None
    ) -> Measured:
        gauge = Gauge(len(parts), len(self._reply))
        logprob = self._logprob(request, parts, gauge, cache)
        shares, bias, log_gain = map(torch.stack, zip(*gauge.readings, strict=True))
        spans = sorted(request.spans, key=lambda x: not x.schedule.is_closed_loop)  # as the table
        covered = torch.tensor([[_covered(x, span.positions) for x in parts] for span in spans])
        covered = covered.to(bias).view(len(spans), len(parts))
        return Measured(logprob, shares.mean(dim=0).T, bias @ covered, log_gain @ covered)

    @torch.no_grad()
    def _logprob(
        self, request: Request, parts: Sequence[range], gauge: Gauge, cache: DynamicCache | None
    ) -> float:
        spans = [*request.spans, *(TokenSpan(part, _NO_BIAS) for part in parts)]
        rows = [dataclasses.replace(request, spans=spans)], [self._reply]
        (logits,) = forced_logits(self._engine.model, *rows, self._engine.layers, gauge, cache)
        tokens = torch.tensor(self._reply, device=logits.device)
        return -float(torch.nn.functional.cross_entropy(logits.float(), tokens, reduction="sum"))

    def _start(self, first: int) -> int:
        """The prompt's last token is always read, since it chooses the reply's first."""
        return 0 if self._cache is None else min(first, self._request.length - 1)

    def _cache_before(self, first: int) -> DynamicCache | None:
        if self._cache is None or not (kept := self._start(first)):
            return None
        cache = DynamicCache()
        for number, layer in enumerate(self._cache.layers):
            if layer.is_initialized:
                cache.update(layer.keys[:, :, :kept], layer.values[:, :, :kept], number)
        return cache


def _covered(part: range, span: range) -> float:
    return len(range(max(part.start, span.start), min(part.stop, span.stop))) / len(part)
