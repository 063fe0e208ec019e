"""The door: the keywords of a call become one `Steering` for each row."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lapa2_ext.control import values
from lapa2_ext.control.methods import Method, checked_branches
from lapa2_ext.control.schedules import FLOORS, HeadFloor, LengthAware, Schedule, require_schedule
from lapa2_ext.control.soft import Prefix
from lapa2_ext.control.spans import Span, TokenSpan, row_of_spans

_OFF = LengthAware(0)


@dataclass(frozen=True)
class Steering:
    """What one row boosts, before any of it has been found among the tokens."""

    prefixes: tuple[Prefix | None, ...] = (None,)  # one for each branch of the method
    chat: bool = False  # a text prefix is the system message, and a text prompt the user's turn
    spans: tuple[Span, ...] | None = None  # None: the prefix or system message is the span
    schedule: Schedule = HeadFloor()  # noqa: RUF009 (frozen); for the spans that have none
    boost: float = 1.0
    anchor_alpha: float | None = None  # None for no anchor

    def placed(self, positions: range, span: Span | None = None) -> list[TokenSpan]:
        """A named span, or else the implied one, at its positions; or nothing, if it is off."""
        schedule = self.schedule if span is None or span.schedule is None else span.schedule
        boost = self.boost * (1 if span is None else span.boost)
        is_off = type(schedule) is LengthAware and schedule == _OFF
        return [TokenSpan(positions, schedule, boost)] if positions and boost and not is_off else []

    def texts(self) -> list[str]:
        return [prefix for prefix in self.prefixes if isinstance(prefix, str)]


def steering_of_rows(
    *,
    spans: Any,
    boost: Any,
    alpha: Any,
    schedule: Schedule | None,
    anchor: Any,
    anchor_alpha: float | None,
    prefix: Any,
    span: Any = None,
    system: Any = None,
    method: Method | None = None,
    chat: bool = False,
) -> Callable[[int], list[Steering]]:
    """Checks the keywords at once. The result takes the number of rows, which may come later."""
    branches = (None,) if method is None else checked_branches(method)
    if method is not None and (prefix is not None or system is not None):
        raise ValueError(
            "a method holds its own prefixes, so give no prefix or system beside it; "
            "chat=True makes them system messages"
        )
    if schedule is not None:
        require_schedule(schedule)
        if alpha is not None:
            raise ValueError("give alpha or a schedule, not both; the anchor has anchor_alpha")
        schedule = schedule if spans is not None else with_full_guard(schedule)
    values.anchor_alpha(False, anchor_alpha, None)
    settings = (
        _spans(spans) if span is None else _positions(span),
        values.per_row("prefix", prefix, values.text),
        values.per_row("system", system, values.text),
        values.per_row("boost", boost, values.number),
        values.per_row("alpha", alpha, values.optional_number),
        values.per_row("anchor", anchor, values.flag),
    )

    def row(
        spans: tuple[Span, ...] | None,
        prefix: str | None,
        system: str | None,
        boost: float,
        alpha: float | None,
        anchor: bool,
    ) -> Steering:
        if prefix and system:
            raise ValueError("give a prefix or a system message, not both")
        return Steering(
            (prefix or system,) if prefix or system else branches,
            chat or bool(system),
            spans,
            LengthAware(alpha) if alpha is not None else schedule or Steering.schedule,
            boost,
            values.anchor_alpha(anchor, anchor_alpha, alpha),
        )

    return lambda rows: [*map(row, *(setting.for_rows(rows) for setting in settings))]


def with_full_guard(schedule: Schedule) -> Schedule:
    """A floor that the caller chose for a prefix or system message guards any text, as it has since
    the first release."""
    if isinstance(schedule, FLOORS) and schedule.echo_guard is None and not schedule.prefill:
        schedule = copy.copy(schedule)
        object.__setattr__(schedule, "echo_guard", True)
    return schedule


def _spans(value: Any) -> values.PerRow[tuple[Span, ...] | None]:
    rows = value if values.is_list(value) else []
    if rows and all(row is None or values.is_list(row) for row in rows):
        return values.PerRow("spans", tuple(map(row_of_spans, rows)), shared=False)
    return values.PerRow("spans", (row_of_spans(value),), shared=True)


def _positions(value: Any) -> values.PerRow[tuple[Span, ...] | None]:
    def parse(name: str, pair: Any) -> tuple[Span, ...]:
        return () if pair is None else (Span(positions=values.positions(name, pair)),)

    value = values.plain(value)
    if values.is_list(value) and all(x is None or values.is_list(values.plain(x)) for x in value):
        return values.per_row("span", value, parse)
    return values.PerRow("span", (parse("span", value),), shared=True)
