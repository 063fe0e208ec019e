"""The door: the keywords of a call become one `Steering` for each row."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from lapa2_ext.control import values
from lapa2_ext.control.methods import Method, checked_branches, combines
from lapa2_ext.control.schedules import (
    HeadFloor,
    LengthAware,
    RuleBias,
    RuleGain,
    Schedule,
    require_schedule,
)
from lapa2_ext.control.soft import Prefix
from lapa2_ext.control.spans import Span, TokenSpan, row_of_spans

T = TypeVar("T")
Never = str | Collection[str] | Sequence[Collection[str] | None] | None  # for all rows, or for each

_OFF = LengthAware(0)


@dataclass(frozen=True)
class Steering:
    """What one row boosts, before any of it has been found among the tokens."""

    prefixes: tuple[Prefix | None, ...] = (None,)  # one for each branch of the method
    chat: bool = False  # a text prefix is the system message, and a text prompt the user's turn
    spans: tuple[Span, ...] | None = None  # None: the prefix or system message is the span
    schedule: Schedule = HeadFloor()  # noqa: RUF009 (frozen); for a prefix
    boost: float = 1.0
    anchor_alpha: float | None = None  # None for no anchor
    # For a system message, and for the named spans that have no schedule.
    rule_schedule: Schedule = RuleGain()  # noqa: RUF009
    guidance: float = 0.0
    never: tuple[str, ...] = ()  # texts that may not appear in the reply

    def placed(self, positions: range, schedule: Schedule, boost: float = 1.0) -> list[TokenSpan]:
        """A span with its own `boost` at its positions; or nothing, if it is off."""
        guidance = self.guidance if boost > 0 and self.boost >= 0 else 0.0
        is_off = not (boost := boost * self.boost) or (
            type(schedule) is LengthAware and schedule == _OFF
        )
        if not positions or (is_off and not guidance):
            return []
        return [TokenSpan(positions, _OFF if is_off else schedule, boost, guidance)]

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
    guidance: Any = 0.0,
    never: Any = None,
    heads: object = None,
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
    if heads is not None and (alpha is not None or not (schedule or RuleBias())._takes_heads):
        raise ValueError(
            "heads bring a schedule of their own, so give no alpha or schedule beside them"
        )
    defaults = default_schedules(method, has_heads=heads is not None)
    values.anchor_alpha(False, anchor_alpha, None)
    settings = (
        _lists("spans", spans, row_of_spans),
        values.per_row("prefix", prefix, values.text),
        values.per_row("system", system, values.text),
        values.per_row("boost", boost, values.number),
        values.per_row("alpha", alpha, values.optional_number),
        values.per_row("anchor", anchor, values.flag),
        values.per_row("guidance", guidance, values.not_negative),
        _lists("never", never, functools.partial(values.never, "never")),
    )

    def row(
        spans: tuple[Span, ...] | None,
        prefix: str | None,
        system: str | None,
        boost: float,
        alpha: float | None,
        anchor: bool,
        guidance: float,
        never: tuple[str, ...],
    ) -> Steering:
        if prefix and system:
            raise ValueError("give a prefix or a system message, not both")
        chosen = schedule if alpha is None else LengthAware(alpha)
        return Steering(
            (prefix or system,) if prefix or system else branches,
            chat or bool(system),
            spans,
            chosen or defaults[0],
            boost,
            values.anchor_alpha(anchor, anchor_alpha, alpha),
            chosen or defaults[1],
            guidance,
            never,
        )

    return lambda rows: [*map(row, *(setting.for_rows(rows) for setting in settings))]


def default_schedules(method: Method | None, has_heads: bool = False) -> tuple[Schedule, Schedule]:
    """For a prefix, and for a rule. Heads that the caller gives serve both. To a method that
    combines branches, a system message is one more prefix."""
    if has_heads:
        return RuleBias(), RuleBias()
    own = (method or Method)._default_schedule
    return own, own if method is not None and combines(method) else RuleGain()


def _lists(name: str, value: Any, parse: Callable[[Any], T]) -> values.PerRow[T]:
    """A list for all rows, or a list of lists with one for each."""
    rows = value if values.is_list(value) else []
    if rows and all(row is None or values.is_list(row) for row in rows):
        return values.PerRow(name, tuple(map(parse, rows)), shared=False)
    return values.PerRow(name, (parse(value),), shared=True)
