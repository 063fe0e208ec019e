"""`score`: the log-probabilities that generation would give to a continuation, in one pass."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lapa2_ext.attention.table import SpanTable
from lapa2_ext.control import methods
from lapa2_ext.control.messages import Messages
from lapa2_ext.control.methods import Method
from lapa2_ext.control.schedules import Schedule
from lapa2_ext.control.spans import Spans
from lapa2_ext.control.steering import steering_of_rows
from lapa2_ext.engine.combining import Combiner
from lapa2_ext.engine.engine import Engine, RequestGroup
from lapa2_ext.engine.generate import listed_prompts
from lapa2_ext.hf import models, patches, support
from lapa2_ext.hf.context import CONTEXT, ForwardContext, holding
from lapa2_ext.hf.guidance import guiding
from lapa2_ext.hf.head_files import HeadsFile
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.soft import Placed, planting_cache
from lapa2_ext.hf.windows import Fading

_BATCH_TOKENS = 2048  # by default. Each may have a row of logits

_Row = tuple[RequestGroup, list[int]]  # a prompt's requests, and its continuation


@dataclass(frozen=True)
class Score:
    """One continuation's tokens, and the natural logarithm of each one's probability."""

    token_ids: list[int]
    token_logprobs: list[float]

    @property
    def logprob(self) -> float:
        return sum(self.token_logprobs, 0.0)


def score(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    prompts: str | Messages | Iterable[str | Messages],
    continuations: str | Iterable[str],
    *,
    spans: Spans = None,
    boost: float | Sequence[float] = 1.0,
    guidance: float | Sequence[float] = 0.0,
    heads: HeadsFile | None = None,
    prefix: str | Sequence[str | None] | None = None,
    system: str | Sequence[str | None] | None = None,
    method: Method | None = None,
    alpha: float | Sequence[float | None] | None = None,
    schedule: Schedule | None = None,
    anchor: bool | Sequence[bool] = False,
    anchor_alpha: float | None = None,
    chat: bool = False,
    reference_layout: bool = False,
    layers: Iterable[int] | None = None,
    batch_size: int | None = None,
    **template_options: Any,
) -> list[Score]:
    """Score each continuation after its prompt, under the settings of `generate`.

    A continuation is tokenized alone, and gets no end token. One prompt serves any number of
    continuations, and one continuation any number of prompts. Logits processors, the echo guard
    among them, take no part.
    """
    listed = listed_prompts(prompts)
    texts = [continuations] if isinstance(continuations, str) else list(continuations)
    if wrong := [text for text in texts if not isinstance(text, str)]:
        raise ValueError(f"a continuation must be a text, not {wrong[0]!r}")
    listed *= len(texts) if len(listed) == 1 else 1
    texts *= len(listed) if len(texts) == 1 else 1
    if len(listed) != len(texts):
        raise ValueError(f"there are {len(texts)} continuations for {len(listed)} prompts")
    steerings = steering_of_rows(
        spans=spans,
        boost=boost,
        guidance=guidance,
        heads=heads,
        prefix=prefix,
        system=system,
        method=method,
        alpha=alpha,
        schedule=schedule,
        anchor=anchor,
        anchor_alpha=anchor_alpha,
        chat=chat,
    )(len(listed))
    engine = Engine(model, tokenizer, template_options, method, layers, reference_layout, heads)
    if unknown := sorted(engine.given_options):
        raise TypeError(f"score() takes no {unknown[0]}: it is not an option of the chat template")
    engine.batch_rows(batch_size)

    rows = []
    for number, (prompt, text, steering) in enumerate(zip(listed, texts, steerings, strict=True)):
        ids = engine.builder.encoder.text(text)
        support.require_known(model, ids)
        rows.append((engine.prepare(prompt, steering, f"prompt {number}", len(ids)), ids))
    scores = [Score([], []) for _ in rows]
    for numbers in _batches(engine, rows, batch_size):
        found = _logprobs(engine, [rows[number] for number in numbers])
        for number, logprobs in zip(numbers, found, strict=True):
            scores[number] = Score(rows[number][1], logprobs.tolist())
    return scores


def _batches(engine: Engine, rows: Sequence[_Row], size: int | None) -> Iterator[list[int]]:
    """The numbers of rows of like length, so that little is spent on padding."""
    widths = [max(len(x.ids) for x in group.requests) + len(ids) for group, ids in rows]
    batch: list[int] = []
    for number in sorted((i for i, row in enumerate(rows) if row[1]), key=widths.__getitem__):
        group, ids = rows[number]
        obstacle = support.length_obstacle(engine.model, widths[number] - 1)
        if obstacle and not support.length_obstacle(engine.model, widths[number] - len(ids)):
            raise ValueError(f"one pass cannot score prompt {number}, because {obstacle}")
        most = size or _BATCH_TOKENS // (widths[number] * len(group.requests))
        if batch and (len(batch) >= most or obstacle):
            yield batch
            batch = []
        batch.append(number)
    if batch:
        yield batch


@torch.no_grad()
def _logprobs(engine: Engine, rows: Sequence[_Row]) -> Iterator[Tensor]:
    """The padding is on the right, where causality hides it from every kind of model."""
    model, virtual = engine.model, models.virtual_tokens(engine.model)
    requests = [request for group, _ in rows for request in group.requests]
    texts = [request.ids + ids[:-1] for group, ids in rows for request in group.requests]
    width, prompt_lengths = max(map(len, texts)), [len(request.ids) for request in requests]
    ids = torch.tensor([x + x[-1:] * (width - len(x)) for x in texts], device=model.device)
    inputs: dict[str, Any] = {"attention_mask": torch.ones_like(ids), "use_cache": False}
    if "logits_to_keep" in inspect.signature(models.base_of(model).forward).parameters:
        inputs["logits_to_keep"] = width - min(prompt_lengths) + 1
    if soft := [Placed(row, *x.soft) for row, x in enumerate(requests) if x.soft]:
        inputs |= {models.CACHE: planting_cache(soft), "use_cache": True}

    if any(request.spans for request in requests):
        real = ids.new_ones(len(ids), virtual + width, dtype=torch.bool)
        lengths = [virtual + length for length in prompt_lengths]
        table = SpanTable.of([request.spans for request in requests], real, engine.layers, lengths)
        kv_len, queries = real.sum(dim=1).int(), models.queries_of(model, width)
        metadata = table.metadata(kv_len, queries, decoding=False, end=virtual + width)
        inputs[CONTEXT] = ForwardContext(metadata, guidance=table)
        Fading(model, table).warn_once(virtual + width)
    is_ours = CONTEXT in inputs or support.obstacle(model) is None
    with holding(inputs.get(CONTEXT)), contextlib.ExitStack() as stack:
        if is_ours:
            stack.enter_context(patches.our_attention(model))
        if any(group.steering.guidance for group, _ in rows):
            stack.enter_context(guiding(models.base_of(model)))
        logits = model(input_ids=ids, **inputs).logits
    if CONTEXT in inputs:
        inputs[CONTEXT].require_used(type(models.base_of(model)).__name__, table)

    starts = iter(enumerate(length - 1 + logits.shape[1] - width for length in prompt_lengths))
    for group, continuation in rows:
        own = [next(starts) for _ in group.requests]
        steps = torch.stack([logits[row, at : at + len(continuation)] for row, at in own]).float()
        tokens = torch.tensor(continuation, device=steps.device)
        scores = steps[0]
        if methods.combines(engine.method):
            combiner, last = Combiner(engine.method, 1, len(tokens)), tokens.roll(1)[:, None]
            scores = torch.cat([*map(combiner.scores, steps.unbind(dim=1), last)])
        yield scores.log_softmax(dim=1).gather(1, tokens[:, None])[:, 0]
