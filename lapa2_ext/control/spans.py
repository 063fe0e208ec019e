"""Spans: the parts of a prompt that are boosted, each with its schedule."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Integral
from typing import Any, NamedTuple

from lapa2_ext.control import values
from lapa2_ext.control.heads import Heads, Role
from lapa2_ext.control.rule_gain import Gain
from lapa2_ext.control.schedules import Schedule, schedule_from, schedule_to_json

LONGEST_TEXT = 100_000  # characters


@dataclass(frozen=True)
class Span:
    """A part of the prompt to boost.

    Args:
        text: the span is the tokens that overlap its first match. In a chat, only the messages' own
            words are searched.
        schedule: the rule for its bias; by default the call's.
        boost: multiplies the bias. 0 is off, and a negative one suppresses.
        message: search only the message of this number, from 0; a negative one counts from the
            last. With no text, the span is that whole message.
        positions: (start, stop) in the place of a text: half-open token positions, with padding and
            virtual tokens not counted.
    """

    text: str | None = None
    schedule: Schedule | None = None
    _: KW_ONLY
    boost: float = 1.0
    message: int | None = None
    positions: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if len(values.text("a span's text", self.text) or "") > LONGEST_TEXT:
            raise ValueError(
                f"a span's text is longer than the limit of {LONGEST_TEXT:,} characters; "
                "name its message or its positions instead"
            )
        object.__setattr__(self, "boost", values.number("boost", self.boost))
        if self.schedule is not None:
            object.__setattr__(self, "schedule", schedule_from(self.schedule))
        if isinstance(self.message, bool) or not isinstance(self.message, Integral | None):
            raise ValueError(f"message must be a message's number, not {self.message!r}")
        if (self.positions is None) == (self.text is None and self.message is None):
            raise ValueError("a span needs a text or a message, or else positions")
        if self.positions is not None:
            object.__setattr__(self, "positions", values.positions("positions", self.positions))

    def to_json(self) -> dict[str, Any]:
        given = vars(self) | {"schedule": self.schedule and schedule_to_json(self.schedule)}
        return {name: value for name, value in given.items() if value is not None}


class TokenSpan(NamedTuple):
    """A span that has been found. Its positions count every token that the model attends to."""

    positions: range
    schedule: Schedule
    boost: float = 1.0
    guidance: float = 0.0  # if not 0, the span-masked query skips it. A row has one value
    calibration: tuple[Heads, Role] | None = None  # the heads add their bias to the schedule's
    gain: Gain | None = None  # under `RuleGain`

    def first_steered(self, prompt: int) -> int:
        """The position of the first query that it acts on, after a prompt of this length."""
        if not self.schedule.prefill:
            return prompt
        return self.positions.stop if self.gain is None else prompt - self.gain.opening


GivenSpan = Span | str | Mapping[str, Any]  # a text stands for its Span, as do a Span's arguments
# For every row, or a list for each row. None there leaves the row its prefix or system message.
Spans = GivenSpan | Sequence[GivenSpan] | Sequence[Sequence[GivenSpan] | None] | None

MAX_SPANS = 64  # in a row. Each costs every biased layer some work


def spans_from(given: Any) -> tuple[Span, ...]:
    """One row's. One span stands for a list of it."""
    items = given if values.is_list(given) else [given]
    if len(items) > MAX_SPANS:
        raise ValueError(f"a row has {len(items)} spans; the limit is {MAX_SPANS}")
    return tuple(map(_span_from, items))


def _span_from(given: Any) -> Span:
    if isinstance(given, str):
        return Span(given)
    if isinstance(given, Span):
        return given
    if not isinstance(given, Mapping):
        raise ValueError(f"a span must be a text, a Span or an object, not {reprlib.repr(given)}")
    return Span(**values.arguments("a span", given, [field.name for field in fields(Span)]))
