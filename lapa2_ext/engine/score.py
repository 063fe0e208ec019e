"""`score`: the log-probabilities that generation would give to a continuation, from one pass."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedTokenizerBase

from lapa2_ext.control import methods
from lapa2_ext.control.messages import Messages
from lapa2_ext.engine import forced
from lapa2_ext.engine.combining import Combiner
from lapa2_ext.engine.engine import Engine
from lapa2_ext.engine.generate import listed_prompts
from lapa2_ext.engine.sequence import RequestGroup
from lapa2_ext.hf import support
from lapa2_ext.hf.models import Model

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
    engine, steerings = Engine.for_call(
        model, tokenizer, len(listed), options | {"batch_size": batch_size}
    )
    if options.get("require"):
        raise ValueError("score() writes no reply, so it takes no require")
    if unknown := sorted(engine.given_options):
        raise TypeError(f"score() takes no {unknown[0]}: it is not an option of the chat template")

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
        reason = support.unsupported_length(engine.model, widths[number] - 1)
        if reason and not support.unsupported_length(engine.model, widths[number] - len(ids)):
            raise ValueError(f"one pass cannot score prompt {number}, because {reason}")
        most = size or _BATCH_TOKENS // (widths[number] * len(group.requests))
        if batch and (len(batch) >= most or reason):
            yield batch
            batch = []
        batch.append(number)
    if batch:
        yield batch


@torch.no_grad()
def _logprobs(engine: Engine, rows: Sequence[_Row]) -> Iterator[Tensor]:
    requests = [request for group, _ in rows for request in group.requests]
    continuations = [ids for group, ids in rows for _ in group.requests]
    logits = iter(forced.logits(engine, requests, continuations))
    for group, continuation in rows:
        branches = [next(logits) for _ in group.requests]
        tokens = torch.tensor(continuation, device=branches[0].device)
        blocks: Iterable[Tensor] = branches[0].split(_BLOCK)
        size = _BLOCK
        if methods.combines(engine.method):
            blocks, size = _combined(engine.method, branches, tokens), 1
        # Small results between the blocks would keep the heap from using a block's memory again.
        logprobs = tokens.new_empty(len(tokens), dtype=torch.float32)
        for scores, own, out in zip(blocks, tokens.split(size), logprobs.split(size), strict=True):
            out.copy_(-cross_entropy(scores.float(), own, reduction="none"))
        yield logprobs


def _combined(method: methods.Method, branches: list[Tensor], tokens: Tensor) -> Iterator[Tensor]:
    combiner = Combiner(
        method, tokens.new_empty(len(branches), 1, len(tokens), dtype=torch.float32)
    )
    for token, *logits in zip(tokens, *branches, strict=True):
        yield combiner.scores(torch.stack(logits)[:, None].float())
        combiner.append(token[None])
