"""From the flags and columns of `lapa2 generate --cocon` to steering with contents."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from lapa2_ext.cli.cells import given
from lapa2_ext.cli.common import blaming
from lapa2_ext.cli.rows import InputRow, RowFlags
from lapa2_ext.cocon.engine import ContentSteering
from lapa2_ext.control import values
from lapa2_ext.control.schedules import LengthAware
from lapa2_ext.records.reader import Record
from lapa2_ext.records.results import Line


@dataclasses.dataclass(frozen=True)
class ContentFlags(RowFlags):
    """A record's own `content` takes the place of the flag's."""

    path: Path
    contents: Sequence[str]
    taus: Sequence[float]

    def row(self, record: Record) -> InputRow:
        others = {name: x for name, x in record.fields.items() if name != "content"}
        row = super().row(Record(others, record.place))
        with blaming(record):
            own = given(record, "content")
            contents = self.contents if own is None else own if isinstance(own, list) else [own]
            if not contents or not all(values.text("a content", x) for x in contents):
                raise ValueError("--cocon needs --content, or a column `content`")
            if len(self.taus) not in (0, 1, len(contents)):
                raise ValueError(f"give one --tau, or one for each of {len(contents)} contents")
        taus = [values.number("--tau", x) for x in self.taus or [0.0]]
        taus *= len(contents) // len(taus)
        # The default schedule is for a prefix alone.
        alpha = row.alpha if self.schedule_flags.names_one else row.alpha or 0.0
        steering = ContentSteering(
            **vars(row.steering),
            contents=tuple(contents),
            taus=tuple(taus),
            content_schedule=LengthAware(0) if alpha == 0 else row.steering.schedule,
        )
        shown: Line = {"cocon": str(self.path), "content": [*contents], "tau": taus}
        shown |= {
            "content_alpha": alpha,
            "content_schedule": self.schedule if alpha is None else None,
        }
        return dataclasses.replace(row, steering=steering, shown=row.shown | shown)
