"""Running all records through a job: in order, in constant memory, resumably, and as a team."""

import contextlib
import hashlib
import itertools
import json
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from lapa2_ext.cli.rows import Order
from lapa2_ext.control.soft import SoftPrefix
from lapa2_ext.decoding.job import Job
from lapa2_ext.decoding.processes import Team
from lapa2_ext.hf import soft
from lapa2_ext.records.results import Line
from lapa2_ext.records.writer import DIGEST, Writer

_RECORDED_OPTIONS = ("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p")


@dataclass
class LongRun:
    job: Job
    orders: Callable[[], Iterator[Order]]  # reads the input anew
    team: Team
    settings: Line  # what every line records
    _columns: Line = field(default_factory=dict)
    _rows: int = 0

    def check(self, model: Any) -> None:
        """Lays out every row, so that a bad last one costs no generation."""
        job, digest = self.job, hashlib.sha256()
        self.settings |= {"greedy": not job.setting("do_sample")}
        self.settings |= {name: job.setting(name) for name in _RECORDED_OPTIONS} | {DIGEST: None}
        for order in self.orders():
            self._rows += 1
            self._columns |= order.lines(order.lay_out(job), [""], self.settings)[0]
            digest.update(_identity(order))
        for prefix in order.request.prefixes:
            for part in prefix.keys + prefix.values if isinstance(prefix, SoftPrefix) else ():
                digest.update(part.float().cpu().numpy().tobytes())
        digest.update(json.dumps([job.samples, soft.origin_of(model).weights]).encode())
        self.settings[DIGEST] = digest.hexdigest()[:16]
        if any(theirs != self.settings for theirs in self.team.gather(self.settings)):
            raise ValueError("the processes differ in their input, their model or their options")

    def run(self, output: Path | None, resume: bool, batch_size: int | None, streams: bool) -> None:
        """`streams`: the job shows its one text itself."""
        writes = self.team.leads and (output is not None or not streams)
        with Writer(output, [*self._columns]) if writes else contextlib.nullcontext() as writer:
            start = self._start(writer if resume else None)
            done, self.settings["seed"] = self.team.gather(start)[0]
            # A bar would garble results that go to the same terminal.
            quiet = streams or not writes or (output is None and sys.stdout.isatty())
            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            bar = Progress(
                *columns, console=Console(stderr=True), disable=quiet, redirect_stdout=False
            )
            with bar:
                samples = self.job.samples
                task = bar.add_task(
                    "Generating", total=self._rows * samples, completed=done * samples
                )
                for lines in self._rounds(done, self.job.batch_rows(batch_size)):
                    if writer is not None:
                        writer.write(lines)
                    bar.advance(task, len(lines))

    def _start(self, earlier: Writer | None) -> tuple[int, int]:
        """The rows that are done, and the seed."""
        if self.settings["seed"] is None:
            stored = str(((earlier and earlier.first_stored()) or {}).get("seed"))
            self.settings["seed"] = int(stored) if stored.isdecimal() else secrets.randbits(32)
        blank = [""] * self.job.samples
        expected = (x.lines(x.lay_out(self.job), blank, self.settings) for x in self.orders())
        return earlier.resume(expected) if earlier else 0, self.settings["seed"]

    def _rounds(self, done: int, size: int) -> Iterator[list[Line]]:
        """In each, every process takes an equal part of the next rows."""
        orders = itertools.islice(self.orders(), done, None)
        while taken := [*itertools.islice(orders, size * self.team.size)]:
            part = -(-len(taken) // self.team.size)
            first = part * self.team.rank
            own = self._lines(taken[first : first + part], done + first)
            yield [*itertools.chain(*self.team.gather([*own]))]
            done += len(taken)

    def _lines(self, orders: list[Order], first: int) -> Iterable[Line]:
        rows = [order.lay_out(self.job) for order in orders]
        results = iter(self.job.run(rows, first, self.settings["seed"]) if rows else ())
        for order, row in zip(orders, rows, strict=True):
            texts = [next(results).text for _ in range(self.job.samples)]
            yield from order.lines(row, texts, self.settings)


def _identity(order: Order) -> bytes:
    """The same for a row in any format of file."""
    request, others = order.request, order.other_fields.values()
    texts = [prefix for prefix in request.prefixes if isinstance(prefix, str)]
    passed = sorted(str(value) for value in others if value not in (None, ""))
    return json.dumps([request.prompt, texts, request.chat, request.alpha, passed]).encode()
