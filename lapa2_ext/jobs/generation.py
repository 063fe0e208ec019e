"""The long run of `lapa2 generate`."""

import collections
import dataclasses
import itertools
import json
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor

from lapa2_ext.control.soft import SoftPrefix
from lapa2_ext.engine.engine import Engine
from lapa2_ext.engine.result import Result
from lapa2_ext.engine.sequence import RequestGroup
from lapa2_ext.hf import origins
from lapa2_ext.jobs import recorded
from lapa2_ext.jobs.long_run import LongRun
from lapa2_ext.jobs.rows import InputRow, RowFlags
from lapa2_ext.records.results import Line
from lapa2_ext.records.source import Record

_RECORDED_OPTIONS = ("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p")


def recorded_options(options: Line) -> Line:
    """Those of a settings file that have no field of their own."""
    others = {x: y for x, y in options.items() if x not in (*_RECORDED_OPTIONS, "do_sample")}
    return {"options": others} if others else {}


class Generation(LongRun[InputRow]):
    def __init__(
        self,
        engine: Engine,
        records: Iterable[Record],
        flags: RowFlags,
        settings: Line,
        resumed: Path | None = None,
    ) -> None:
        sampling = {name: engine.setting(name) for name in _RECORDED_OPTIONS}
        settings = settings | {"greedy": not engine.setting("do_sample")} | sampling
        super().__init__(lambda: map(self._flags.row, records), settings, resumed)
        self._engine, self._flags = engine, flags

    def check_with(self, prefixes: Iterable[object], weights: Iterable[Tensor]) -> None:
        """`weights` are any others that the texts depend on."""
        trained = (prefix for prefix in prefixes if isinstance(prefix, SoftPrefix))
        weights = [*weights, *(x for own in trained for x in own.keys + own.values)]
        self.check(
            *(x.float().cpu().numpy().tobytes() for x in weights),
            json.dumps(
                [self._engine.samples, origins.origin_of(self._engine.model).weights]
            ).encode(),
        )

    def blank(self, row: InputRow) -> list[Line]:
        return row.blank_lines(row.prepare(self._engine), self._engine.samples, self.settings)

    def identity(self, row: InputRow) -> bytes:
        return row.identity()

    def recall(self, stored: Iterator[Line]) -> Line:
        first = [*itertools.islice(stored, 1)]
        seed = str(first[0].get("seed")) if first else ""
        return {
            "seed": int(seed) if seed.isdecimal() else secrets.randbits(32),
            "schedule": recorded.recall(itertools.chain(first, stored)),
        }

    def settle(self, recalled: Line) -> None:
        if self.settings["seed"] is None:
            self.settings["seed"] = recalled["seed"]
        self._flags = dataclasses.replace(self._flags, earlier=recalled["schedule"])

    def results(self, rows: Iterator[InputRow], first: int, size: int) -> Iterator[list[Line]]:
        started, samples = collections.deque[list[Line]](), self._engine.samples

        def start(row: InputRow) -> RequestGroup:
            group = row.prepare(self._engine)
            started.append(row.blank_lines(group, samples, self.settings))
            return group

        results = self._engine.run(map(start, rows), first, self.settings["seed"])
        while own := [*itertools.islice(results, samples)]:
            yield [*map(self.filled, started.popleft(), own)]

    def filled(self, blank: Line, result: Result) -> Line:
        outcome = {"failed": result.failed, "tries": result.tries} if "max_tries" in blank else {}
        return super().filled(blank, result) | outcome
