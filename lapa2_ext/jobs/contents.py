"""From the flags and columns of `lapa2 generate --cocon` to steering with contents."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from lapa2_ext.control.steering import OFF
from lapa2_ext.jobs import recorded
from lapa2_ext.jobs.cells import given
from lapa2_ext.jobs.rows import InputRow, RowFlags
from lapa2_ext.records.results import Line
from lapa2_ext.records.source import Record, blaming
from lapa2_ext.related.cocon.engine import ContentSteering, contents_and_taus


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContentFlags(RowFlags):
    """A record's own `content` takes the place of the flag's."""

    path: Path
    contents: Sequence[str]
    taus: Sequence[float]

    def row(self, record: Record) -> InputRow:
        others = {name: x for name, x in record.fields.items() if name != "content"}
        row = super().row(Record(others, record.place))
        with blaming(record.place):
            own = given(record, "content")
            if own is None and not self.contents:
                raise ValueError("--cocon needs --content, or a column `content`")
            contents, taus = contents_and_taus(
                self.contents if own is None else own, self.taus or 0.0
            )
        alpha, schedule = row.shown["alpha"], row.shown["schedule"]
        if not (alpha is not None or self.steering.names_schedule or recorded.OWN in schedule):
            alpha = 0.0  # the default schedule is for a prefix alone
        steering = ContentSteering(
            **vars(row.steering),
            contents=contents,
            taus=taus,
            content_schedule=OFF if alpha == 0 else row.steering.schedule_of_prefix,
        )
        shown: Line = {"cocon": str(self.path), "content": [*contents], "tau": [*taus]}
        shown |= {"content_alpha": alpha, "content_schedule": schedule if alpha is None else None}
        return dataclasses.replace(row, steering=steering, shown=row.shown | shown)
