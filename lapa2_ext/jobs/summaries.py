"""The long run of `lapa2 summarize`."""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from transformers import PreTrainedModel

from lapa2_ext.hf import origins
from lapa2_ext.jobs.long_run import LongRun
from lapa2_ext.records.results import Line, passed_values, with_input_fields
from lapa2_ext.records.source import Record, blaming
from lapa2_ext.related.summarization.engine import SummaryEngine


class Summaries(LongRun[Record]):
    def __init__(
        self,
        engine: SummaryEngine,
        rows: Callable[[], Iterator[Record]],
        settings: Line,
        resumed: Path | None = None,
    ) -> None:
        super().__init__(rows, settings, resumed)
        self._engine = engine

    def check_with(self, model: PreTrainedModel) -> None:
        self.check(json.dumps(origins.origin_of(model).weights).encode())

    def blank(self, row: Record) -> list[Line]:
        others = dict(row.fields)
        article, length = others.pop("article"), others.pop("length")
        with blaming(row.place):
            line = {"length": length, "text": "", "long_input": self._engine.check(article, length)}
        return [with_input_fields(line | self.settings, others)]

    def identity(self, row: Record) -> bytes:
        return json.dumps(passed_values(row.fields)).encode()

    def results(self, rows: Iterator[Record], first: int, size: int) -> Iterator[list[Line]]:
        while own := [*itertools.islice(rows, size)]:
            articles, lengths = ([x.fields[name] for x in own] for name in ("article", "length"))
            for row, result in zip(own, self._engine.run(articles, lengths), strict=True):
                yield [self.filled(self.blank(row)[0], result)]
