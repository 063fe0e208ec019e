"""Deciding which of a job's sequences run at a time."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from lapa2_ext.engine.core import EngineCore
from lapa2_ext.engine.memory import BatchLimit
from lapa2_ext.engine.options import max_new_tokens, spanning_rows
from lapa2_ext.engine.sequence import Sequence
from lapa2_ext.hf import models, support
from lapa2_ext.hf.models import Model

_BATCH_TEXTS = 16  # by default in a batch, and at most for each prompt of a chosen batch size


class Scheduler:
    """Both its methods yield the sequences in their order, each once it has finished."""

    def __init__(self, model: Model, options: dict[str, Any], batch_size: int | None) -> None:
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        self._model, self._options = model, options
        self.samples: int = models.generation_setting(model, options, "num_return_sequences") or 1
        self.batch_size = batch_size or max(_BATCH_TEXTS // self.samples, 1)  # in prompts
        self.needs_static_batches = spanning_rows(options) is not None
        # The option for which a call must stay one batch.
        self.whole = spanning_rows(options) if batch_size is None else None
        texts = min(_BATCH_TEXTS * (batch_size or 1), self.batch_size * self.samples)
        self._limit = BatchLimit(texts, "texts", "max_new_tokens, or shorten the prompt")
        # `max_length` and `min_length` would count a row's padding.
        has_minimum = models.generation_setting(model, options, "min_length")
        self._counts_padding = bool(has_minimum or not options.get("max_new_tokens"))

    def continuously(
        self, core: EngineCore, given: Iterator[Sequence], goes_on: Callable[[Sequence], bool]
    ) -> Iterator[Sequence]:
        """A sequence joins as soon as there is room for it. When it has finished, `goes_on` may set
        it up anew, and it then joins at once, while the cache still holds its prompt."""
        taken = collections.deque[Sequence]()  # and not yet yielded
        waiting = collections.deque[Sequence]()

        def step(texts: int) -> list[Sequence]:
            joining = [
                waiting.popleft() for _ in range(min(texts - len(core.running), len(waiting)))
            ]
            for _, alike in itertools.groupby(joining, self._kind):
                core.add(*alike)
            running = [*core.running]
            core.step()
            return [sequence for sequence in running if sequence.finish_reason]

        def start_again() -> None:
            core.clear()
            waiting.clear()
            waiting.extend(_restarted(x) for x in taken if not x.finish_reason)

        def take_more() -> bool:
            room = max(self._limit.size - len(core.running) - len(waiting), 0)
            waiting.extend(more := [*itertools.islice(given, room)])
            taken.extend(more)
            return bool(taken)

        while take_more():
            with core.patched():
                while take_more() and not taken[0].finish_reason:
                    left = len(core.running) + len(waiting)
                    finished = self._limit.run(step, left, undo=start_again)
                    waiting.extendleft([*filter(goes_on, finished)])
            while taken and taken[0].finish_reason:
                yield taken.popleft()

    def in_batches(
        self, finish: Callable[[list[Sequence]], None], given: Iterator[Sequence], pads: bool
    ) -> Iterator[Sequence]:
        """Each batch is finished before the next begins. With `pads`, `finish` pads its prompts."""

        def next_batch(texts: int) -> int:
            """Whole prompts, or some of the samples of one."""
            sample = left[0].seed.sample
            is_part = sample or texts < self.samples
            count = min(texts, self.samples - sample) if is_part else texts - texts % self.samples
            finish(batch := [*map(_restarted, self._alike(left[:count], pads))])
            return len(batch)

        size = None if self.whole else self.batch_size * self.samples
        while left := [*itertools.islice(given, size)]:
            if self.whole and len(left) > self.samples:
                self._limit.remedy = f"the number of prompts: {self.whole} needs them in one batch"
            while left:
                # A streamer reads one batch, and a prompt's beams compete with each other.
                beams = models.generation_setting(self._model, self._options, "num_beams") or 1
                least = self.samples if beams > 1 else 1
                least = len(left) if self.whole or self._options.get("streamer") else least
                count = self._limit.run(next_batch, len(left), least)
                yield from left[:count]
                del left[:count]

    def _kind(self, sequence: Sequence) -> object:
        """Sequences of one kind can be sampled as a batch."""
        width = self._counts_padding and len(sequence.group.ids)
        return id(sequence.options), len(sequence.tokens), width

    def _alike(self, sequences: list[Sequence], pads: bool) -> list[Sequence]:
        """As many of the first as can share a batch without a change to their texts."""
        if pads and any(sequence.group.steering.require for sequence in sequences):
            return sequences[:1]  # so that each has random numbers of its own
        if not self.whole:
            sequences = [*next(itertools.groupby(sequences, self._kind))[1]]
        room = support.padded_slots(self._model) - max_new_tokens(self._options, 0)
        widths: set[int] = set()
        for count, sequence in enumerate(sequences if pads else ()):
            widths |= sequence.group.widths
            if len(widths) > 1 and max(widths) > room:
                if self.whole:
                    raise ValueError(
                        f"{self.whole} needs all prompts in one batch, but padding would change "
                        "this model's logits; if it keeps no state, give a batch_size"
                    )
                return sequences[:count]
        return sequences


def _restarted(sequence: Sequence) -> Sequence:
    sequence.tokens, sequence.finish_reason = [], None
    return sequence
