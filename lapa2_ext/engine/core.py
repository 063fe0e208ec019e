"""The engine's core: sequences that join and leave between steps, over one paged KV cache."""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lapa2_ext.attention.share_recorder import ShareRecorder
from lapa2_ext.engine.block_manager import BlockManager, Row
from lapa2_ext.engine.kv_cache import BLOCK_SIZE
from lapa2_ext.engine.runner import ModelRunner
from lapa2_ext.engine.sampling_batch import SamplingBatch, next_tokens
from lapa2_ext.engine.sequence import Sequence
from lapa2_ext.hf import models, patches, support
from lapa2_ext.hf.cpu_layers import cpu_layers
from lapa2_ext.hf.models import Model
from lapa2_ext.prompts.requests import Request

# A further pass takes about as long as so many tokens of a prefill.
_PASS_ON_CPU, _PASS_ON_GPU = 32, 512


class EngineCore:
    """All its sequences must have the same number of branches. After an error, call `drop_all`."""

    def __init__(
        self, model: Model, tokenizer: PreTrainedTokenizerBase, runner: Callable[[], ModelRunner]
    ) -> None:
        self._model, self._tokenizer, self._new_runner = model, tokenizer, runner
        self._padded_slots = support.padded_slots(model)
        self._pass_cost = _PASS_ON_CPU if models.device_of(model).type == "cpu" else _PASS_ON_GPU
        self.retained_rows = 0  # a finished row always stays until the next ones have joined
        self.retained_tokens = math.inf  # with those of the running rows
        self._runner = runner()
        self._blocks = BlockManager(self._runner.cache)
        self._batches: list[SamplingBatch] = []
        self.running: dict[Sequence, list[Row]] = {}

    def clear(self) -> None:
        """Drops every sequence, and frees the cache."""
        self._runner.forget_steps()
        is_pageable = self._runner.is_pageable
        self._runner, self._batches, self.running = self._new_runner(), [], {}
        self._runner.is_pageable = is_pageable
        self._blocks = BlockManager(self._runner.cache)

    def add(self, *sequences: Sequence) -> None:
        """Those of one call are sampled as a batch, so they need equal options and lengths."""
        self._leave_batches()
        batch = SamplingBatch(self._model, self._tokenizer, [*sequences])
        self._batches.append(batch)
        for sequence in sequences:
            self.running[sequence] = [
                Row(x, x.ids + sequence.tokens, x.actions(), len(x.ids) + batch.max_new_tokens)
                for x in sequence.group.requests
            ]

    def drop(self, sequence: Sequence) -> None:
        for row in self.running.pop(sequence, ()):
            self._blocks.release(row)

    def drop_all(self) -> None:
        """What they have computed can still be shared."""
        for sequence in [*self.running]:
            self.drop(sequence)
        # A model that is handed whole blocks would also read what a failure has left in them.
        if not (self._blocks.is_consistent and self._runner.is_pageable):
            self.clear()

    def fork(self, sequence: Sequence, **changes: object) -> Sequence:
        """Adds a copy that goes on from the same tokens, perhaps with another seed or steering."""
        copy = dataclasses.replace(sequence, tokens=[*sequence.tokens], finish_reason=None)
        vars(copy).update(changes)
        self.add(copy)
        return copy

    def truncate(self, sequence: Sequence, length: int) -> None:
        """It goes on after its first `length` new tokens, even if it had finished."""
        self.drop(sequence)
        sequence.tokens, sequence.finish_reason = sequence.tokens[:length], None
        self.add(sequence)

    def step(self) -> None:
        """Gives every sequence one more token, and drops those that have finished."""
        self._leave_batches()
        rows = [*itertools.chain(*zip(*self.running.values(), strict=True))]  # branch by branch
        started = [row for row in rows if row.blocks]
        with self.patched():
            logits = self._prefill([row for row in rows if not row.blocks]) | self._decode(started)
            stacked = torch.cat([logits[row] for row in rows]).float()
            next_tokens(self._batches, stacked.unflatten(0, (-1, len(self.running))))
        for sequence, own in [*self.running.items()]:
            for row in own:
                row.tokens.append(sequence.tokens[-1])
            if sequence.finish_reason:
                self.drop(sequence)

    def read(
        self, rows: list[Row], recorder: ShareRecorder | None = None, keep: bool = False
    ) -> list[Tensor]:
        """The wanted logits of given texts. Rows that it keeps can be shared until `clear`."""
        with self.patched():
            logits = self._prefill(rows, recorder)
        for row in () if keep else rows:
            self._blocks.release(row)
        return [logits[row] for row in rows]

    def unread(self, request: Request) -> int:
        """How many of a prompt's last tokens the cache lacks."""
        row = Row(request, request.ids, request.actions(), 0)
        return len(row.tokens) - self._blocks.longest_prefix(row)[0]

    def read_ahead(self, request: Request, tokens: int) -> bool:
        """Reads so many more of a long prompt, for a sequence that joins later. False if the model
        cannot go on from a part."""
        stop = len(request.ids) - self.unread(request) + tokens
        if self._runner.is_pageable:
            self.read([Row(request, request.ids[:stop], request.actions(), 0)])
        return self._runner.is_pageable

    @contextlib.contextmanager
    def patched(self) -> Iterator[None]:
        """Hold this over many steps, and they need not patch the model each time."""
        model = self._model
        with (
            support.taking_turns(model),
            patches.our_attention(model),
            cpu_layers(model),
            torch.no_grad(),
        ):
            yield

    def _leave_batches(self) -> None:
        for batch in self._batches:
            batch.running = [x for x in batch.running if x in self.running]
        self._batches = [batch for batch in self._batches if batch.running]

    def _prefill(self, rows: list[Row], recorder: ShareRecorder | None = None) -> dict[Row, Tensor]:
        """The samples of a prompt are read once."""
        firsts: dict[object, Row] = {}
        sources = [firsts.setdefault((id(x.request), x.logits, *x.tokens), x) for x in rows]
        waiting, logits = [*firsts.values()], {}
        while waiting:
            for row in waiting if self._runner.is_pageable else ():
                self._blocks.reuse(row)
            self._blocks.evict(keep=self.retained_rows)
            ready, waiting = self._ready_and_waiting(waiting)
            self._blocks.allocate({row: len(row.tokens) for row in ready}, self.retained_tokens)
            for batch in itertools.chain(*map(self._of_like_length, self._paddable(ready))):
                for row, own in zip(batch, self._runner.prefill(batch, recorder), strict=True):
                    row.computed, logits[row] = len(row.tokens), own[-row.logits :]
        for row, source in zip(rows, sources, strict=True):
            if row is not source:
                self._blocks.share(source, row, source.computed)
                logits[row] = logits[source]
        return logits

    def _decode(self, rows: list[Row]) -> dict[Row, Tensor]:
        self._blocks.allocate({row: row.capacity for row in rows}, self.retained_tokens)
        batches, logits = self._paddable(rows), {}
        for batch, found in zip(batches, self._runner.decode(batches), strict=True):
            for row, own in zip(batch, found.split(1), strict=True):
                row.computed, logits[row] = len(row.tokens), own
        return logits

    def _ready_and_waiting(self, rows: list[Row]) -> tuple[list[Row], list[Row]]:
        """A row waits for another that is about to compute a prefix of it, if that pays."""
        firsts: dict[object, Row] = {}
        saved = {}
        for row in rows:
            first = firsts.setdefault((*row.tokens[: row.computed + BLOCK_SIZE],), row)
            length = row.common_prefix(first, len(first.tokens)) - row.computed
            if row is not first and length >= BLOCK_SIZE:
                saved[row] = length
        if sum(saved.values()) < self._pass_cost or not self._runner.is_pageable:
            return rows, []
        return [row for row in rows if row not in saved], [*saved]

    def _paddable(self, rows: list[Row]) -> list[list[Row]]:
        """Past some length, a model's logits may depend on the longest row in the batch."""
        batches = collections.defaultdict(list)
        for row in rows:
            slots = len(row.tokens) + 1  # with that of a span-masked query
            batches[max(slots, self._padded_slots - 1)].append(row)
        return [*batches.values()]

    def _of_like_length(self, rows: list[Row]) -> Iterator[list[Row]]:
        """Batches whose padding costs less than a further pass."""
        left = sorted(rows, key=lambda row: row.computed - len(row.tokens))
        while left:
            lengths = [len(row.tokens) - row.computed for row in left]
            padding = [*itertools.accumulate(lengths[0] - length for length in lengths)]
            count = sum(tokens <= self._pass_cost for tokens in padding)
            yield left[:count]
            del left[:count]
