"""From the flags and columns of `lapa2 generate --cocon` to requests with contents."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from lapa2_ext.cli.common import blaming
from lapa2_ext.cli.rows import Order, Steering, given
from lapa2_ext.cocon.job import ContentRequest
from lapa2_ext.control import values
from lapa2_ext.records.reader import Record
from lapa2_ext.records.results import Line


@dataclasses.dataclass(frozen=True)
class ContentSteering(Steering):
    """A record's own `content` takes the place of the flag's."""

    path: Path
    contents: Sequence[str]
    taus: Sequence[float]
    scheduled: bool  # a flag named the schedule. Its default is for a prefix alone

    def order(self, record: Record) -> Order:
        others = {name: x for name, x in record.fields.items() if name != "content"}
        order = super().order(Record(others, record.place))
        with blaming(record):
            own = given(record, "content")
            contents = self.contents if own is None else own if isinstance(own, list) else [own]
            if not contents or not all(values.text("a content", x) for x in contents):
                raise ValueError("--cocon needs --content, or a column `content`")
            if len(self.taus) not in (0, 1, len(contents)):
                raise ValueError(f"give one --tau, or one for each of {len(contents)} contents")
        taus = [values.number("--tau", x) for x in self.taus or [0.0]]
        taus *= len(contents) // len(taus)
        alpha = order.request.alpha if self.scheduled else order.request.alpha or 0.0
        request = ContentRequest(
            **vars(order.request), contents=tuple(contents), taus=tuple(taus), content_alpha=alpha
        )
        shown: Line = {
            "cocon": str(self.path),
            "content": [*contents],
            "tau": taus,
            "content_alpha": alpha,
        }
        shown["content_schedule"] = order.schedule_fields if alpha is None else None
        return dataclasses.replace(order, request=request, extra=shown)
