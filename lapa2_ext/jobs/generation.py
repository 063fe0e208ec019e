"""The long run of `lapa2 generate`."""

import dataclasses
import itertools
import json
import secrets
from collections.abc import Iterable, Iterator

from torch import Tensor

from lapa2_ext.control.soft import SoftPrefix
from lapa2_ext.engine.engine import Engine
from lapa2_ext.hf import origins
from lapa2_ext.jobs import recorded
from lapa2_ext.jobs.long_run import LongRun
from lapa2_ext.jobs.rows import InputRow, RowFlags
from lapa2_ext.records.results import Line
from lapa2_ext.records.source import Record

_RECORDED_OPTIONS = ("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p")


class Generation(LongRun[InputRow]):
    def __init__(
        self,
        engine: Engine,
        records: Iterable[Record],
        flags: RowFlags,
        settings: Line,
    ) -> None:
        sampling = {name: engine.setting(name) for name in _RECORDED_OPTIONS}
        settings = settings | {"greedy": not engine.setting("do_sample")} | sampling
        super().__init__(lambda: map(self._flags.row, records), settings)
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
        return row.lines(row.prepare(self._engine), [""] * self._engine.samples, self.settings)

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

    def results(self, rows: list[InputRow], first: int) -> Iterator[Line]:
        groups = [row.prepare(self._engine) for row in rows]
        results = iter(self._engine.run(groups, first, self.settings["seed"]))
        for row, group in zip(rows, groups, strict=True):
            texts = [next(results).text for _ in range(self._engine.samples)]
            yield from row.lines(group, texts, self.settings)
