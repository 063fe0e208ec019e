"""Generating under contents: the usual engine, with the block in the model while a batch runs."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from lapa2_ext.attention.attend import attend
from lapa2_ext.attention.metadata import Layers
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.cocon.block import Block
from lapa2_ext.cocon.host import Host
from lapa2_ext.control import values
from lapa2_ext.control.messages import Messages
from lapa2_ext.control.schedules import Constant, Schedule
from lapa2_ext.control.spans import TokenSpan
from lapa2_ext.control.steering import OFF, Steering
from lapa2_ext.engine.batch import left_padded
from lapa2_ext.engine.engine import Engine, RequestGroup
from lapa2_ext.hf import models, origins, support
from lapa2_ext.hf.models import Model

_TAU = Constant(1.0, prefill=True)  # unlike a schedule's bias, tau acts on the first new token too


@dataclass(frozen=True, kw_only=True)
class ContentSteering(Steering):
    contents: tuple[str, ...] = ()
    taus: tuple[float, ...] = ()  # one for each content
    content_schedule: Schedule = OFF  # for all as one span

    def texts(self) -> list[str]:
        return [*super().texts(), *self.contents]

    def content_spans(self, sizes: Sequence[int]) -> list[TokenSpan]:
        """For contents of these sizes, one after the other."""
        ends = [0, *itertools.accumulate(sizes)]
        each = zip(itertools.pairwise(ends), self.taus, strict=True)
        taus = [TokenSpan(range(*edges), _TAU, tau) for edges, tau in each if tau]
        return self.target(self.content_schedule).at(range(ends[-1])) + taus


def contents_and_taus(content: Any, tau: Any) -> tuple[tuple[str, ...], tuple[float, ...]]:
    """Each is one value or several, and one tau serves all contents."""
    contents, taus = ([*x] if isinstance(x, list | tuple) else [x] for x in (content, tau))
    if not contents or not all(values.text("a content", x) for x in contents):
        raise ValueError("CoCon needs a content that is not empty")
    if len(taus) not in (1, len(contents)):
        raise ValueError(f"give one tau, or one for each of {len(contents)} contents")
    return (*contents,), (*(values.number("tau", x) for x in taus),) * (len(contents) // len(taus))


class ContentEngine(Engine):
    """Each of its prompts comes with a `ContentSteering`."""

    def __init__(
        self,
        model: Model,
        tokenizer: PreTrainedTokenizerBase,
        options: dict[str, Any],
        block: Block,
    ) -> None:
        super().__init__(model, tokenizer, options)
        config = models.text_config(model)
        fits = block.width == config.hidden_size and block.layer < config.num_hidden_layers
        origins.require_origin(model, block.origin, "the CoCon block", fits)
        self._host, self._block = Host(model, tokenizer, block.layer), block.to(model.device)
        self._needs_our_loop = True

    def prepare(
        self,
        prompt: str | Messages,
        steering: Steering,
        name: str = "the prompt",
        new: int | None = None,
    ) -> RequestGroup:
        assert isinstance(steering, ContentSteering)
        longest = max(len(self._encode(text)) for text in steering.contents)
        if longest >= (window := models.context_length(self.model) or math.inf):
            raise ValueError(
                f"a content of {longest} tokens exceeds the model's window of {window}"
            )
        return super().prepare(prompt, steering, name, new)

    @torch.no_grad()
    def _continue(
        self, groups: Sequence[RequestGroup], streams: list[tuple[int, ...]]
    ) -> list[list[int]]:
        steerings = [x.steering for x in groups if isinstance(x.steering, ContentSteering)]
        texts = dict.fromkeys(text for steering in steerings for text in steering.contents)
        states = {x: self._host.lower(self._host.embed([self._encode(x)]))[0] for x in texts}
        _, real = left_padded([group.requests[0].ids for group in groups], self.model.device)
        edit = _CachedBlock(
            self._block,
            steerings,
            [[states[text] for text in steering.contents] for steering in steerings],
            real,
            copies=len(streams) // len(groups),
            new_tokens=self._new_tokens(real.shape[1]),
        )
        with self._host.editing(edit):
            return super()._continue(groups, streams)

    def _encode(self, content: str) -> list[int]:
        """As words in the middle of a text, which is what the block learnt from."""
        ids = self.builder.encoder.text(f" {content.strip()}")
        support.require_known(self.model, ids)
        return ids


class _CachedBlock:
    """The block over a cache of its own: [contents, padding; padding, prompt; new tokens].

    The first call brings each prompt once, and the later ones a token for each of its `copies`.
    Those change tensors only in place, as a CUDA graph needs.
    """

    def __init__(
        self,
        block: Block,
        steerings: Sequence[ContentSteering],
        contents: Sequence[Sequence[Tensor]],
        real: Tensor,
        copies: int,
        new_tokens: int,
    ) -> None:
        self._block, self._copies, device = block, copies, real.device
        joined = nn.utils.rnn.pad_sequence(
            [torch.cat([*own]) for own in contents], batch_first=True
        )
        self._content = block.content_keys_and_values(joined)
        sizes = torch.tensor([sum(map(len, own)) for own in contents], device=device)
        real = torch.cat([torch.arange(joined.shape[1], device=device) < sizes[:, None], real], 1)
        spans = [x.content_spans([*map(len, y)]) for x, y in zip(steerings, contents, strict=True)]
        self._table = SpanTable.of(spans, real, Layers(1)).repeat(copies)
        mask = nn.functional.pad(real, (0, new_tokens - 1), value=True)
        self._mask = mask.repeat_interleave(copies, dim=0)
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
        metadata = self._table.metadata((self._given + self._generated).int().repeat(len(q)))
        return attend(q, self._cache[0], self._cache[1], metadata, 0, self._mask[:, None, None])[0]
