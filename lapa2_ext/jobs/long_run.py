"""Running all records: in order, in constant memory, resumably, and in several processes."""

import collections
import contextlib
import hashlib
import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from lapa2_ext.engine.result import Result
from lapa2_ext.jobs import processes, recorded
from lapa2_ext.records.results import Line
from lapa2_ext.records.writer import DIGEST, FINISH_REASON, Writer, takes_field

T = TypeVar("T")


class LongRun(ABC, Generic[T]):
    """`rows` reads the input anew. `settings` is what every line records."""

    def __init__(
        self, rows: Callable[[], Iterator[T]], settings: Line, resumed: Path | None = None
    ) -> None:
        """`resumed` is the output, if the job is to go on where that ends."""
        self._rows, self.settings = rows, settings
        if processes.gather(resumed is None or takes_field(resumed, FINISH_REASON))[0]:
            self.settings = {FINISH_REASON: None} | settings
        self._columns: Line = {}
        self._count = self._lines = 0

    @abstractmethod
    def blank(self, row: T) -> list[Line]:
        """Its lines with empty texts. Raises if it cannot run."""

    @abstractmethod
    def identity(self, row: T) -> bytes:
        """The same for a row in any format of file."""

    @abstractmethod
    def results(self, rows: Iterator[T], first: int, size: int) -> Iterator[list[Line]]:
        """Each row's lines. `first` is the first row's number, and `size` rows run at a time."""

    def filled(self, blank: Line, result: Result) -> Line:
        reason = {FINISH_REASON: result.finish_reason} if FINISH_REASON in self.settings else {}
        return blank | {"text": result.text} | reason

    def recall(self, stored: Iterator[Line]) -> Line:
        """What `settle` needs, from the lines of an earlier run. Only the first process has any."""
        return {}

    def settle(self, recalled: Line) -> None:
        """Chooses the settings that were left open."""

    def check(self, *shared: bytes) -> None:
        """Tries every row, so that a bad last one costs no work. `shared` identifies the rest."""
        self.settings[DIGEST], digest = None, hashlib.sha256()
        for row in self._rows():
            lines = self.blank(row)
            self._count, self._lines = self._count + 1, self._lines + len(lines)
            self._columns |= lines[0]
            digest.update(self.identity(row))
        digest.update(b"".join(shared))
        self.settings[DIGEST] = digest.hexdigest()[:16]
        if any(theirs != self.settings for theirs in processes.gather(self.settings)):
            raise ValueError("the processes differ in their input, their model or their options")

    def run(self, output: Path | None, resume: bool, size: int, streams: bool = False) -> None:
        """`size` rows at a time. `streams`: the job shows its one text itself."""
        writes = processes.rank() == 0 and (output is not None or not streams)
        with Writer(output, [*self._columns]) if writes else contextlib.nullcontext() as writer:
            earlier = writer if resume else None
            self.settle(processes.gather(self.recall(earlier.stored() if earlier else iter(())))[0])
            blanks = map(self.blank, self._rows())
            done = earlier.resume(blanks, recorded.comparable) if earlier else 0
            done = processes.gather(done)[0]
            stored = done * self._lines // self._count
            outcomes = collections.Counter(
                map(_outcome, itertools.islice(earlier.stored() if earlier else (), stored))
            )
            # A bar would garble results that go to the same terminal.
            quiet = streams or not writes or (output is None and sys.stdout.isatty())
            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            bar = Progress(
                *columns, console=Console(stderr=True), disable=quiet, redirect_stdout=False
            )
            with bar, _saying_how_to_resume(output if writes else None):
                task = bar.add_task("Writing", total=self._lines, completed=stored)
                for lines in self._rounds(done, size):
                    if writer is not None:
                        writer.write(lines)
                    outcomes.update(map(_outcome, lines))
                    bar.advance(task, len(lines))
        if processes.rank() == 0 and (checked := outcomes[True] + outcomes[False]):
            print(f"{outcomes[False]} of {checked} replies still fail a check", file=sys.stderr)

    def _rounds(self, done: int, size: int) -> Iterator[list[Line]]:
        """Several processes each take an equal part of the next rows. One alone runs on."""
        rows, count = itertools.islice(self._rows(), done, None), processes.count()
        results = self.results(rows, done, size) if count == 1 else iter(())
        while finished := [*itertools.islice(results, size)]:
            yield [*itertools.chain(*finished)]
        while taken := [*itertools.islice(rows, size * count)]:
            part = -(-len(taken) // count)
            first = part * processes.rank()
            own = taken[first : first + part]
            lines = [*itertools.chain(*self.results(iter(own), done + first, size))]
            yield [*itertools.chain(*processes.gather(lines))]
            done += len(taken)


def _outcome(line: Line) -> bool | None:
    """Whether it passes its checks, or None if it has none. A table holds a list as JSON."""
    return line.get("failed") in ([], "[]") if line.get("max_tries") else None


@contextlib.contextmanager
def _saying_how_to_resume(output: Path | None) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if output is not None:
            print(f"stopped; --resume goes on where {output} ends", file=sys.stderr)
        raise
