"""The one thread that drives the engine's core, for sequences that other threads hand it."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from lapa2_ext.engine.core import EngineCore
from lapa2_ext.engine.sequence import Sequence

_PREFILL_TOKENS = 256  # between two steps, so that a long prompt stalls no stream
_RETAINED_ROWS = 64


class Worker:
    def __init__(self, core: EngineCore, batch_size: int, cache_tokens: int) -> None:
        self._core, self._batch_size, self.cache_tokens = core, batch_size, cache_tokens
        core.retained_rows, core.retained_tokens = _RETAINED_ROWS, cache_tokens
        self._inbox = queue.SimpleQueue[Callable[[], object]]()
        self._waiting: list[Sequence] = []
        self._futures: dict[Sequence, Future[None]] = {}
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    def finish(self, sequence: Sequence) -> None:
        """Returns when the sequence has ended, or has been dropped."""
        future = Future[None]()

        def enqueue() -> None:
            self._futures[sequence] = future
            self._waiting.append(sequence)

        self._inbox.put(enqueue)
        future.result()

    def drop(self, sequence: Sequence) -> None:
        self._inbox.put(lambda: self._end(sequence))

    def read(self, *arguments: Any) -> Any:
        """As the core's, between two steps."""
        future = Future[Any]()

        def read() -> None:
            try:
                future.set_result(self._core.read(*arguments))
            except Exception as error:
                future.set_exception(error)

        self._inbox.put(read)
        return future.result()

    def _run(self) -> None:
        while True:
            while not self._futures:
                self._inbox.get()()
            with self._core.patched():
                while self._futures:
                    while not self._inbox.empty():
                        self._inbox.get()()
                    self._step()

    def _step(self) -> None:
        self._admit()
        running = [*self._core.running]
        try:
            if running:
                self._core.step()
        except Exception:
            self._step_each_alone(running)
        for sequence in running:
            if sequence.finish_reason:
                self._end(sequence)

    def _admit(self) -> None:
        """Short prompts join at once, and the first long one is read a part at a time."""
        core, budget = self._core, _PREFILL_TOKENS
        for sequence in [*self._waiting]:
            held = sum(map(tokens_of, core.running))
            if (
                len(core.running) >= self._batch_size
                or held + tokens_of(sequence) > self.cache_tokens
            ):
                return
            try:
                request = max(sequence.group.requests, key=core.unread)
                if (unread := core.unread(request)) > _PREFILL_TOKENS:
                    if budget <= 0 or core.read_ahead(request, _PREFILL_TOKENS):
                        budget = 0
                        continue
                elif budget <= -_PREFILL_TOKENS:
                    continue
                core.add(sequence)
                self._waiting.remove(sequence)
                budget -= unread
            except Exception as error:
                self._end(sequence, error)

    def _step_each_alone(self, sequences: list[Sequence]) -> None:
        """After an error, so that only the sequence which causes it fails."""
        self._core.drop_all()
        for sequence in (x for x in sequences if not x.finish_reason):
            try:
                self._core.add(sequence)
                self._core.step()
                self._core.drop(sequence)
                self._waiting.append(sequence)
            except Exception as error:
                self._core.drop_all()
                self._end(sequence, error)
        if all(x in self._futures for x in sequences):  # together they lack the memory
            self._batch_size = max(len(sequences) // 2, 1)

    def _end(self, sequence: Sequence, error: Exception | None = None) -> None:
        self._core.drop(sequence)
        self._waiting = [x for x in self._waiting if x is not sequence]
        if (future := self._futures.pop(sequence, None)) is not None:
            future.set_exception(error) if error else future.set_result(None)


def tokens_of(sequence: Sequence) -> int:
    """The most that it holds in the cache."""
    return sum(len(x.ids) + sequence.options["max_new_tokens"] for x in sequence.group.requests)
