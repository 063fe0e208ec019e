"""`score`: the log-probabilities that generation would give to a continuation, in one pass."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import Cache, PreTrainedTokenizerBase

from lapa2_ext.attention.gauge import Gauge
from lapa2_ext.attention.metadata import Layers
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.control import methods
from lapa2_ext.control.messages import Messages
from lapa2_ext.control.steering import Steering
from lapa2_ext.engine.combining import Combiner
from lapa2_ext.engine.engine import Engine, RequestGroup
from lapa2_ext.engine.generate import listed_prompts
from lapa2_ext.hf import models, patches, support
from lapa2_ext.hf.context import CONTEXT, ForwardContext, holding
from lapa2_ext.hf.guidance import guiding
from lapa2_ext.hf.head_files import HeadsFile, heads_for
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.soft import Placed, planting_cache
from lapa2_ext.hf.windows import Fading
from lapa2_ext.prompts.requests import Request
from lapa2_ext.tuning.products import tuned_products

_BATCH_TOKENS = 2048  # by default. Each may have a row of logits
_BLOCK = 16  # rows of logits whose softmax is held at a time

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
    heads: HeadsFile | None = None,
    reference_layout: bool = False,
    layers: Iterable[int] | None = None,
    batch_size: int | None = None,
    **options: Any,
) -> list[Score]:
    """Score each continuation after its prompt, as `generate` would weigh it.

    `options` are the settings of `generate`, such as `spans` and `boost`, and the template's.

    A continuation is tokenized apart from its prompt, and gets no end token. One prompt serves any
    number of continuations, and one continuation any number of prompts. Logits processors, the
    echo guard among them, take no part.
    """
    listed = listed_prompts(prompts)
    texts = [continuations] if isinstance(continuations, str) else list(continuations)
    if wrong := [text for text in texts if not isinstance(text, str)]:
        raise ValueError(f"a continuation must be a text, not {wrong[0]!r}")
    listed *= len(texts) if len(listed) == 1 else 1
    texts *= len(listed) if len(texts) == 1 else 1
    if len(listed) != len(texts):
        raise ValueError(f"there are {len(texts)} continuations for {len(listed)} prompts")
    settings = Steering.take_from(options)
    steerings = Steering.for_rows(len(listed), heads=heads_for(model, heads), **settings)
    engine = Engine(model, tokenizer, options, settings.get("method"), layers, reference_layout)
    if unknown := sorted(engine.given_options):
        raise TypeError(f"score() takes no {unknown[0]}: it is not an option of the chat template")
    engine.batch_rows(batch_size)

    rows = []
    for number, (prompt, text, steering) in enumerate(zip(listed, texts, steerings, strict=True)):
        rows.append(engine.prepare_forced(prompt, steering, text, f"prompt {number}"))
    scores = [Score([], []) for _ in rows]
    for numbers in _batches(engine, rows, batch_size):
        found = _logprobs(engine, [rows[number] for number in numbers])
        for number, logprobs in zip(numbers, found, strict=True):
            scores[number] = Score(rows[number][1], logprobs.tolist())
    return scores


def _batches(engine: Engine, rows: Sequence[_Row], size: int | None) -> Iterator[list[int]]:
    """The numbers of rows of like length, so that little is spent on padding."""
    widths = [max(group.widths) + len(ids) for group, ids in rows]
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


def forced_logits(
    model: Model,
    requests: Sequence[Request],
    continuations: Sequence[list[int]],
    layers: Layers,
    gauge: Gauge | None = None,
    cache: Cache | None = None,
) -> list[Tensor]:
    """For each request, the logits that choose each token of its continuation, from one pass.

    The padding is on the right, where causality hides it from every kind of model. A `cache` holds
    some first tokens of the prompts, and gets the others.
    """
    virtual, prompt_lengths = models.virtual_tokens(model), [len(x.ids) for x in requests]
    texts = [request.ids + ids[:-1] for request, ids in zip(requests, continuations, strict=True)]
    width = max(map(len, texts))
    ids = torch.tensor(
        [x + x[-1:] * (width - len(x)) for x in texts], device=models.device_of(model)
    )
    inputs: dict[str, Any] = {"attention_mask": torch.ones_like(ids), "use_cache": False}
    if "logits_to_keep" in inspect.signature(models.base_of(model).forward).parameters:
        kept = width - min(prompt_lengths) + 1
        # Given a count, autograd would copy the frozen output layer for each row.
        last = torch.arange(width - kept, width, device=ids.device)
        inputs["logits_to_keep"] = last if torch.is_grad_enabled() else kept
    held = 0 if cache is None else cache.get_seq_length()
    if soft := [Placed(row, *x.soft) for row, x in enumerate(requests) if x.soft]:
        cache = planting_cache(soft)
    if cache is not None:
        inputs |= {models.CACHE: cache, "use_cache": True}

    with support.taking_turns(model), tuned_products(model), contextlib.ExitStack() as stack:
        if any(request.spans for request in requests):
            real = ids.new_ones(len(ids), virtual + width, dtype=torch.bool)
            lengths = [virtual + length for length in prompt_lengths]
            table = SpanTable.of([request.spans for request in requests], real, layers, lengths)
            kv_len, queries = real.sum(dim=1).int(), models.queries_of(model, width) - held
            metadata = table.metadata(kv_len, queries, decoding=False, end=virtual + width)
            inputs[CONTEXT] = ForwardContext(replace(metadata, gauge=gauge), guidance=table)
            Fading(model, table).warn_once(virtual + width)
            stack.enter_context(holding(inputs[CONTEXT]))
            if table.is_guided:
                stack.enter_context(guiding(models.base_of(model)))
        if CONTEXT in inputs or support.obstacle(model) is None:
            stack.enter_context(patches.our_attention(model))
        logits = model(input_ids=ids[:, held:], **inputs).logits
    if CONTEXT in inputs:
        inputs[CONTEXT].require_used(type(models.base_of(model)).__name__, table)
    starts = (length - 1 + logits.shape[1] - width for length in prompt_lengths)
    own = zip(logits, starts, continuations, strict=True)
    return [row[start : start + len(continuation)] for row, start, continuation in own]


@torch.no_grad()
def _logprobs(engine: Engine, rows: Sequence[_Row]) -> Iterator[Tensor]:
    requests = [request for group, _ in rows for request in group.requests]
    continuations = [ids for group, ids in rows for _ in group.requests]
    logits = iter(forced_logits(engine.model, requests, continuations, engine.layers))
    for group, continuation in rows:
        branches = [next(logits) for _ in group.requests]
        tokens = torch.tensor(continuation, device=branches[0].device)
        blocks: Iterable[Tensor] = branches[0].split(_BLOCK)
        size = _BLOCK
        if methods.combines(engine.method):
            combiner, size = Combiner(engine.method, 1, len(tokens)), 1
            steps = (torch.stack(step).float() for step in zip(*branches, strict=True))
            blocks = map(combiner.scores, steps, tokens.roll(1)[:, None])
        # Small results between the blocks would keep the heap from using a block's memory again.
        logprobs = tokens.new_empty(len(tokens), dtype=torch.float32)
        for scores, own, out in zip(blocks, tokens.split(size), logprobs.split(size), strict=True):
            out.copy_(-cross_entropy(scores.float(), own, reduction="none"))
        yield logprobs
