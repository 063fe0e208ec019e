"""The passes over a prompt and its reply: with steering, without, and with each part hidden."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lapa2_ext.attention.share_recorder import ShareRecorder
from lapa2_ext.attention.table import feedback_first
from lapa2_ext.control.schedules import Constant
from lapa2_ext.control.spans import TokenSpan
from lapa2_ext.engine import forced
from lapa2_ext.engine.engine import Engine
from lapa2_ext.prompts.requests import Request

_NO_BIAS = Constant(0, prefill=True)


class Measured(NamedTuple):
    logprobs: Tensor  # of each of the reply's tokens
    shares: Tensor  # [parts, reply's tokens]
    bias: Tensor  # [layers, parts], as means over a part's tokens
    log_gain: Tensor  # the same


class Passes:
    """The engine keeps the first pass's keys, so each later one starts where its own differ."""

    def __init__(self, engine: Engine, request: Request, reply: list[int]) -> None:
        self._engine, self._request, self._reply = engine, request, reply

    def steered(self, parts: Sequence[range]) -> Measured:
        return self._measured(self._request, parts, keep=True)

    def unsteered(self, parts: Sequence[range]) -> Measured:
        return self._measured(dataclasses.replace(self._request, spans=()), parts, keep=False)

    def logprobs_without(self, part: range) -> Tensor:
        """The part's own keys are stale, but no query sees them."""
        spans = [*self._request.spans, TokenSpan(part, _NO_BIAS)]
        return self._logprobs(spans, ShareRecorder(1, hides=True), keep=False)

    def _measured(self, request: Request, parts: Sequence[range], keep: bool) -> Measured:
        recorder = ShareRecorder(len(parts), len(self._reply))
        measured = [TokenSpan(part, _NO_BIAS, boost=0) for part in parts]
        logprobs = self._logprobs([*request.spans, *measured], recorder, keep)
        shares, bias, log_gain = map(torch.stack, zip(*recorder.readings, strict=True))
        spans = feedback_first(request.spans)  # as the table
        covered = torch.tensor([[_covered(x, span.positions) for x in parts] for span in spans])
        covered = covered.to(bias).view(len(spans), len(parts))
        return Measured(logprobs, shares.mean(dim=0).T, bias @ covered, log_gain @ covered)

    @torch.no_grad()
    def _logprobs(self, spans: list[TokenSpan], recorder: ShareRecorder, keep: bool) -> Tensor:
        request = dataclasses.replace(self._request, spans=spans)
        (logits,) = forced.logits(self._engine, [request], [self._reply], recorder, keep)
        tokens = torch.tensor(self._reply, device=logits.device)
        return -torch.nn.functional.cross_entropy(logits.float(), tokens, reduction="none").cpu()


def _covered(part: range, span: range) -> float:
    return len(range(max(part.start, span.start), min(part.stop, span.stop))) / len(part)
