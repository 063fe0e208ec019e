"""Generating under contents: the usual engine, with the block in the model during each pass."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from lapa2_ext.attention.attend import layer_attention
from lapa2_ext.attention.layers import Layers
from lapa2_ext.attention.share_recorder import ShareRecorder
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.control import values
from lapa2_ext.control.messages import Messages
from lapa2_ext.control.schedules import Constant, Schedule
from lapa2_ext.control.spans import TokenSpan
from lapa2_ext.control.steering import OFF, Steering
from lapa2_ext.engine.block_manager import Row
from lapa2_ext.engine.core import EngineCore
from lapa2_ext.engine.decode_batch import block_table
from lapa2_ext.engine.engine import Engine
from lapa2_ext.engine.kv_cache import PrefillCache
from lapa2_ext.engine.runner import ModelRunner
from lapa2_ext.engine.sequence import RequestGroup, left_padded
from lapa2_ext.hf import models, origins, support
from lapa2_ext.hf.models import Model
from lapa2_ext.prompts.requests import Action, Request
from lapa2_ext.related.cocon.block import Block
from lapa2_ext.related.cocon.host import Host

_TAU = Constant(1.0, prefill=True)  # unlike a schedule's bias, tau acts on the first new token too
_KEPT_CONTENTS = 1024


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


@dataclass(frozen=True, kw_only=True)
class ContentRequest(Request):
    contents: list[tuple[int, ...]]
    content_spans: list[TokenSpan]

    def actions(self, outlasts_call: bool = False) -> list[Action]:
        """The block acts from the prompt's last token on."""
        return [
            *super().actions(outlasts_call),
            (self.length - 1, repr((self.contents, self.content_spans))),
        ]


class ContentEngine(Engine):
    """Each of its prompts comes with a `ContentSteering`."""

    def __init__(
        self, model: Model, tokenizer: PreTrainedTokenizerBase, block: Block, **options: Any
    ) -> None:
        super().__init__(model, tokenizer, **options)
        config = models.text_config(model)
        fits = block.width == config.hidden_size and block.layer < config.num_hidden_layers
        origins.require_origin(model, block.origin, "the CoCon block", fits)
        self._host, self._block = Host(model, tokenizer, block.layer), block.to(model.device)
        self._needs_core = True

    @functools.cached_property
    def core(self) -> EngineCore:
        runner = functools.partial(_ContentRunner, self._host, self._block, self.layers)
        return EngineCore(self.model, self.tokenizer, runner)

    def prepare(
        self,
        prompt: str | Messages,
        steering: Steering,
        name: str = "the prompt",
        new: int | None = None,
    ) -> RequestGroup:
        assert isinstance(steering, ContentSteering)
        contents = [(*self._encode(text),) for text in steering.contents]
        longest = max(map(len, contents))
        if longest >= (window := models.context_length(self.model) or math.inf):
            raise ValueError(
                f"a content of {longest} tokens exceeds the model's window of {window}"
            )
        (request,) = (group := super().prepare(prompt, steering, name, new)).requests
        spans = steering.content_spans([*map(len, contents)])
        request = ContentRequest(**vars(request), contents=contents, content_spans=spans)
        return dataclasses.replace(group, requests=[request])

    def _encode(self, content: str) -> list[int]:
        """As words in the middle of a text, which is what the block learnt from."""
        ids = self.builder.encoder.text(f" {content.strip()}")
        support.require_known(self.model, ids)
        return ids


class _ContentRunner(ModelRunner):
    """The block's keys and values for the text are one more layer of the KV cache. The host lays
    them out for each pass, so a step is neither compiled nor captured."""

    def __init__(self, host: Host, block: Block, layers: Layers) -> None:
        super().__init__(host.model, layers, {"disable_compile": True})
        self._host, self._block = host, block

        @functools.lru_cache(maxsize=_KEPT_CONTENTS)
        def content(ids: tuple[int, ...]) -> Tensor:
            """Its keys and values, [tokens, 2, heads, size]."""
            states = host.lower(host.embed([ids]))
            return torch.cat(block.content_keys_and_values(states)).permute(2, 0, 1, 3)

        self._content = content

    def prefill(self, rows: list[Row], recorder: ShareRecorder | None = None) -> Tensor:
        with self._editing(rows):
            return super().prefill(rows, recorder)

    def decode(self, batches: list[list[Row]]) -> list[Tensor]:
        logits = []
        for rows in batches:
            with self._editing(rows):
                logits += super().decode([rows])
        return logits

    @contextlib.contextmanager
    def _editing(self, rows: list[Row]) -> Iterator[None]:
        """The block attends to [contents, padding; padding, text]."""
        requests = [row.request for row in rows if isinstance(row.request, ContentRequest)]
        content_k, content_v, content_mask = self._padded_contents(requests)
        _, text_mask = left_padded([row.tokens for row in rows], content_k.device)
        blocks, computed = block_table(rows, content_k.device), [row.computed for row in rows]
        queries = max(len(row.tokens) - row.computed for row in rows)
        cache = PrefillCache(self.cache, blocks, text_mask, computed, queries)
        mask = torch.cat([content_mask, text_mask], dim=1)
        lengths = [x.length + sum(map(len, x.contents)) for x in requests]
        table = SpanTable.of([x.content_spans for x in requests], mask, Layers(1), lengths)
        edited = blocks.new_tensor([len(row.tokens) - row.request.length + 1 for row in rows])
        count = min(int(edited.max()), queries)
        metadata = table.metadata(blocks.new_full([len(rows)], mask.shape[1]), count)

        def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            k, v = cache.update(k, v, -1)
            k, v = torch.cat([content_k, k], dim=2), torch.cat([content_v, v], dim=2)
            out, _ = layer_attention(q[:, :, -count:], k, v, metadata, 0, mask[:, None, None])
            return nn.functional.pad(out, (0, 0, queries - count, 0))

        is_edited = torch.arange(queries, 0, -1, device=mask.device) <= edited[:, None]
        with self._host.editing(lambda x: self._block(x, attention).where(is_edited[..., None], x)):
            yield

    def _padded_contents(self, requests: list[ContentRequest]) -> tuple[Tensor, Tensor, Tensor]:
        """Their keys, their values and their attention mask."""
        rows = [torch.cat([self._content(ids) for ids in x.contents]) for x in requests]
        k, v = nn.utils.rnn.pad_sequence(rows, batch_first=True).permute(2, 0, 3, 1, 4)
        sizes = torch.tensor([*map(len, rows)], device=k.device)
        return k, v, torch.arange(k.shape[2], device=k.device) < sizes[:, None]
