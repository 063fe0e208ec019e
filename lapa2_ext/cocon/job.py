"""Generating under contents: the usual job, with the block in the model while a batch decodes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lapa2_ext.cocon.block import Block
from lapa2_ext.cocon.host import Host
from lapa2_ext.control.boosts import Boost, Boosts
from lapa2_ext.control.methods import Prompt
from lapa2_ext.control.schedules import Schedule
from lapa2_ext.decoding.job import Job
from lapa2_ext.decoding.layout import Batch, Request, Row
from lapa2_ext.hf import models, soft
from lapa2_ext.ops import feedback
from lapa2_ext.ops.attention import biased_attention


@dataclass(frozen=True)
class ContentRequest(Request):
    contents: tuple[str, ...]
    taus: tuple[float, ...]  # one for each content
    content_alpha: float | None  # for all contents as one span. None for the job's schedule

    def steering_texts(self) -> list[str]:
        return [*super().steering_texts(), *self.contents]


class ContentJob(Job):
    """Its requests are `ContentRequest`s."""

    def __init__(
        self, model: Any, tokenizer: Any, options: dict[str, Any], schedule: Schedule, block: Block
    ) -> None:
        super().__init__(model, tokenizer, options, Prompt(), schedule)
        config = models.text_config(model)
        fits = block.width == config.hidden_size and block.layer < config.num_hidden_layers
        soft.require_origin(model, block.origin, "the CoCon block", fits)
        self._host, self._block = Host(model, tokenizer, block.layer), block.to(model.device)
        self._needs_our_loop = True

    def lay_out(self, request: Request) -> Row:
        assert isinstance(request, ContentRequest)
        longest = max(len(self._encode(text)) for text in request.contents)
        if longest >= (window := models.context_length(self._model) or math.inf):
            raise ValueError(
                f"a content of {longest} tokens exceeds the model's window of {window}"
            )
        return super().lay_out(request)

    @torch.no_grad()
    def _continue(self, rows: Sequence[Row], streams: list[tuple[int, ...]]) -> list[list[int]]:
        requests = [row.request for row in rows if isinstance(row.request, ContentRequest)]
        texts = dict.fromkeys(text for request in requests for text in request.contents)
        states = {x: self._host.lower(self._host.embed([self._encode(x)]))[0] for x in texts}
        real = Batch.of([row.branches[0] for row in rows], self._model.device).real
        edit = _CachedBlock(
            self._block,
            requests,
            [[states[text] for text in request.contents] for request in requests],
            real,
            self._schedule,
            copies=len(streams) // len(rows),
            new_tokens=self._new_tokens(real.shape[1]),
        )
        with self._host.editing(edit):
            return super()._continue(rows, streams)

    def _encode(self, content: str) -> list[int]:
        """As words in the middle of a text, which is what the block learnt from."""
        text = f" {content.strip()}"
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


class _CachedBlock:
    """The block over a cache of its own: [contents, padding; padding, prompt; new tokens].

    The first call brings each prompt once, and the later ones a token for each of its `copies`.
    Those change tensors only in place, as a CUDA graph needs.
    """

    def __init__(
        self,
        block: Block,
        requests: Sequence[ContentRequest],
        contents: Sequence[Sequence[Tensor]],
        real: Tensor,
        schedule: Schedule,
        copies: int,
        new_tokens: int,
    ) -> None:
        self._block, self._copies, device = block, copies, real.device
        joined = nn.utils.rnn.pad_sequence(
            [torch.cat([*own]) for own in contents], batch_first=True
        )
        self._content = block.content_keys_and_values(joined)
        ends = [[0, *itertools.accumulate(map(len, own))] for own in contents]
        sizes = torch.tensor([own[-1] for own in ends], device=device)
        real = torch.cat([torch.arange(joined.shape[1], device=device) < sizes[:, None], real], 1)

        # The first span is all contents, for the schedule. Then each one's, for its tau.
        boosts = [
            [Boost(range(x[-1]), y.content_alpha)] for x, y in zip(ends, requests, strict=True)
        ]
        self._boosts = Boosts.of(boosts, real, schedule).repeat(copies)
        spans = [torch.tensor([*itertools.pairwise(own)], dtype=torch.int32) for own in ends]
        taus = [torch.tensor(request.taus, dtype=torch.float32) for request in requests]
        own_spans, self._taus, self._mask = (
            x.to(device).repeat_interleave(copies, dim=0)
            for x in (
                nn.utils.rnn.pad_sequence(spans, batch_first=True),
                nn.utils.rnn.pad_sequence(taus, batch_first=True)[:, None],
                nn.functional.pad(real, (0, new_tokens - 1), value=True),
            )
        )
        self._spans = torch.cat([self._boosts.spans, own_spans], dim=1)
        self._given, self._generated = real.shape[1], sizes.new_zeros(1)
        self._cache: list[Tensor] = []

    def __call__(self, states: Tensor) -> Tensor:
        step = self._step if self._cache else self._prefill
        out = self._block(states, step)
        return torch.cat([states[:, :-1], out[:, -1:]], dim=1)

    def _prefill(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Only the last query's result is used."""
        for content, text in zip(self._content, (k, v), strict=True):
            spare = (0, 0, 0, self._mask.shape[1] - self._given)
            given = nn.functional.pad(torch.cat([content, text], dim=2), spare)
            self._cache.append(given.repeat_interleave(self._copies, dim=0))
        out = self._attend(q[:, :, -1:].repeat_interleave(self._copies, dim=0))
        return out[:: self._copies].expand_as(q)

    def _step(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        slot = self._given - 1 + self._generated.add_(1)
        for cache, new in zip(self._cache, (k, v), strict=True):
            cache.index_copy_(2, slot, new)
        return self._attend(q)

    def _attend(self, q: Tensor) -> Tensor:
        (k, v), generated = self._cache, self._generated
        options: dict[str, Any] = {
            "spans": self._spans,
            "bias": torch.cat([self._boosts.bias(generated), self._taus], dim=2),
            "key_mask": self._mask,
            "kv_len": (self._given + generated).int().repeat(len(q)),
        }
        if (loop := self._boosts.feedback(generated)) is None:
            return biased_attention(q, k, v, return_share=False, **options)
        return feedback.attend(q, k, v, lambda share: loop.bias(share, 0, required=True), **options)
