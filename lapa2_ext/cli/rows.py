"""From an input record and the flags to a request, and to the lines that record it."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from lapa2_ext.cli.common import blaming
from lapa2_ext.cli.method_flags import MethodFlags
from lapa2_ext.control import values
from lapa2_ext.control.schedules import Constant, HeadFloor, LengthAware, Schedule, ShareFloor
from lapa2_ext.decoding.job import Job
from lapa2_ext.decoding.layout import Request, Row
from lapa2_ext.records.reader import Record
from lapa2_ext.records.results import Line, with_input_fields

_OWN_FIELDS = ("prompt", "prefix", "system", "alpha")


def schedule_of(
    floor: float | None, alpha: float | None, bias: float | None, echo_guard: bool | None
) -> Schedule:
    given = {"--floor": floor, "--alpha": alpha, "--bias": bias}
    if len(flags := [flag for flag, value in given.items() if value is not None]) > 1:
        raise ValueError(f"give {flags[0]} or {flags[1]}, not both")
    if alpha is not None:
        return LengthAware(alpha, bool(echo_guard))
    if bias is not None:
        return Constant(bias, bool(echo_guard))
    guard = echo_guard is not False
    return HeadFloor(echo_guard=guard) if floor is None else ShareFloor(floor, guard)


@dataclass(frozen=True)
class Order:
    """One record's request, with all that its lines must show."""

    record: Record
    flags: MethodFlags
    schedule: Schedule
    request: Request
    extra: Line = field(default_factory=dict)  # further settings to record

    @property
    def other_fields(self) -> Line:
        return {name: x for name, x in self.record.fields.items() if name not in _OWN_FIELDS}

    @property
    def schedule_fields(self) -> Line:
        return {"name": type(self.schedule).__name__, **vars(self.schedule)}

    def lay_out(self, job: Job) -> Row:
        with blaming(self.record):
            return job.lay_out(self.request)

    def lines(self, row: Row, texts: list[str], settings: Line) -> list[Line]:
        alpha, anchor_alpha = self.request.alpha if row.boosted else 0.0, self.request.anchor_alpha
        shared = self.flags.fields() | {
            "alpha": alpha,
            "schedule": self.schedule_fields if alpha is None else None,
            "anchor": anchor_alpha is not None,
            "anchor_alpha": anchor_alpha,
            **self.extra,
        }
        own = ({"prompt": self.request.prompt, "text": x, "sample": n} for n, x in enumerate(texts))
        return [with_input_fields(line | shared | settings, self.other_fields) for line in own]


@dataclass(frozen=True)
class Steering:
    """The flags that a record's own fields can replace."""

    flags: MethodFlags
    schedule: Schedule
    alpha: float | None
    anchor: bool
    anchor_alpha: float | None

    def order(self, record: Record) -> Order:
        with blaming(record):
            prefix, system, own_alpha = (given(record, name) for name in _OWN_FIELDS[1:])
            flags, own_alpha = self.flags.with_own(prefix, system), _alpha(own_alpha)
            alpha = self.alpha if own_alpha is None else own_alpha
            request = Request(
                record.fields["prompt"],
                tuple(flags.built.branches()),
                chat=bool(flags.system),
                alpha=own_alpha if self.schedule.echo_guard else alpha,  # only a schedule guards
                anchor_alpha=values.anchor_alpha(self.anchor, self.anchor_alpha, alpha),
            )
            return Order(record, flags, self.schedule, request)


def given(record: Record, name: str) -> Any:
    value = record.fields.get(name)
    return None if isinstance(value, str) and not value.strip() else value


def _alpha(value: Any) -> float | None:
    """A table's is a text, perhaps with a decimal comma."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    return values.alpha(value)
