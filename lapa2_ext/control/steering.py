"""The one door for settings. Python, the command and the server each build a `Steering` for a row.

It checks itself, and decides which schedule each span gets. Nothing later chooses a default.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

from lapa2_ext.checks.check import Check, GivenCheck
from lapa2_ext.control import values
from lapa2_ext.control.heads import Heads
from lapa2_ext.control.messages import Messages, checked_examples, systems_of
from lapa2_ext.control.methods import Method, Prompt, checked_branches, combines
from lapa2_ext.control.schedules import (
    LengthAware,
    RuleBias,
    RuleGain,
    Schedule,
    schedule_from,
    schedule_to_json,
)
from lapa2_ext.control.soft import Prefix
from lapa2_ext.control.spans import Span, TokenSpan, spans_from

Never = str | Collection[str] | Sequence[Collection[str] | None] | None  # for all rows, or for each
Examples = Messages | Sequence[Messages | None] | None  # the same
Require: TypeAlias = (
    "GivenCheck | Sequence[GivenCheck] | Sequence[Sequence[GivenCheck] | None] | None"
)

OFF = LengthAware(0)
_LARGEST = 1e30  # leaves float32 room for the logarithm of a length, and for a sum of spans

_CHECKS = {
    "boost": values.number,
    "guidance": values.not_negative,
    "never": values.never,
    "examples": checked_examples,
    "require": values.checks,
    "tries": values.tries,
    "fallback": values.text,
    "prefix": values.text,
    "system": values.text,
    "alpha": values.optional_number,
    "prefill": values.optional_flag,
    "echo_guard": values.optional_flag,
    "anchor": values.flag,
    "anchor_alpha": values.optional_number,
}
IN_JSON = ("spans", "schedule", "chat", *_CHECKS)
_KEYWORDS = (*IN_JSON, "heads", "method")
_ONE_A_ROW = ("boost", "guidance", "prefix", "system", "alpha", "anchor", "fallback")


class Target(NamedTuple):
    """A span with its final schedule, before it has been found among the tokens."""

    schedule: Schedule = OFF
    boost: float = 0.0
    guidance: float = 0.0

    @property
    def is_on(self) -> bool:
        return self.schedule != OFF or self.guidance != 0

    def at(self, positions: range) -> list[TokenSpan]:
        return [TokenSpan(positions, *self)] if positions and self.is_on else []


class Targets(NamedTuple):
    """By their role in the prompt."""

    soft_prefix: Target
    prefix: Target  # a text, or else a PEFT adapter's virtual tokens
    system: Target
    examples: Target
    named: tuple[Target, ...]  # one for each of `Steering.spans`
    anchor: Target | None


@dataclass(frozen=True, kw_only=True)
class Steering:
    """One row's settings, as `generate` describes them. Spans and schedules may come as JSON."""

    spans: tuple[Span, ...] | None = None  # None: the prefix or system message is the span
    boost: float = 1.0
    guidance: float = 0.0
    never: tuple[str, ...] = ()
    examples: tuple[dict[str, Any], ...] = ()  # turns that go after the system message
    require: tuple[Check, ...] = ()
    tries: int = values.DEFAULT_TRIES
    fallback: str | None = None  # the text of a reply that no try has made pass
    heads: Heads | None = None
    prefix: str | None = None
    system: str | None = None
    method: Method | None = None
    chat: bool = False  # a text prefix is the system message, and a text prompt the user's turn
    chat_data: Mapping[str, Any] | None = None  # the row's own tools and documents
    alpha: float | None = None
    schedule: Schedule | None = None
    prefill: bool | None = None  # if given, this and the next replace those of every schedule
    echo_guard: bool | None = None
    anchor: bool = False
    anchor_alpha: float | None = None
    rule_default: Schedule = RuleGain()  # noqa: RUF009 (frozen); a resumed job keeps its own

    def __post_init__(self) -> None:
        checked = {x: check(x, values.plain(getattr(self, x))) for x, check in _CHECKS.items()}
        checked["spans"] = None if self.spans is None else spans_from(self.spans)
        checked["schedule"] = None if self.schedule is None else schedule_from(self.schedule)
        is_chat = self.chat or self.system is not None or bool(checked["examples"])
        vars(self).update(checked, chat=is_chat)
        if self.method is not None and (self.prefix or self.system):
            raise ValueError(
                "a method holds its own prefixes, so give no prefix or system beside it; "
                "chat=True makes them system messages"
            )
        if self.prefix and self.system:
            raise ValueError("give a prefix or a system message, not both")
        if self.schedule is not None and self.alpha is not None:
            raise ValueError("give alpha or a schedule, not both; the anchor has anchor_alpha")
        if self.heads and not self._schedule_for(is_rule=True).calibration_by(self.heads):
            raise ValueError(
                "heads bring a schedule of their own, so give no alpha or schedule beside them"
            )
        if self.method is not None:
            checked_branches(self.method)
        self.targets()  # checks the numbers that only their products show to be too large

    @classmethod
    def for_rows(cls, rows: int | None, **settings: Any) -> list[Self]:
        """From a call's keywords, of which some may have one value for each row. With `rows` not
        yet known, it checks as many as those have."""
        listed = {name: values.plain(x) for name, x in settings.items() if _is_by_row(name, x)}
        rows = next(map(len, listed.values()), 1) if rows is None else rows
        for name, own in listed.items():
            if len(own) != rows:
                raise ValueError(f"{name} has {len(own)} values for {rows} rows")
        if not listed:
            return [cls(**settings)] * rows
        return [cls(**settings | {x: own[i] for x, own in listed.items()}) for i in range(rows)]

    @classmethod
    def take_from(cls, keywords: dict[str, Any]) -> dict[str, Any]:
        """Removes the settings from a call's keywords, and returns them."""
        return {name: keywords.pop(name) for name in _KEYWORDS if name in keywords}

    @classmethod
    def from_json(cls, given: Any, known: Collection[str] = IN_JSON) -> Self:
        try:
            return cls(**values.arguments("lapa2", given, known))
        except TypeError as error:  # in JSON, a wrong type is one more wrong value
            raise ValueError(str(error)) from None

    def to_json(self) -> dict[str, Any]:
        """Those that differ from their default, except a method and heads."""
        given = {x: getattr(self, x) for x in IN_JSON if getattr(self, x) != getattr(Steering, x)}
        given |= {x: [*given[x]] for x in ("never", "examples") if x in given}
        given |= {"require": [x.to_json() for x in self.require]} if self.require else {}
        given |= {"schedule": schedule_to_json(self.schedule)} if self.schedule else {}
        return given | ({} if self.spans is None else {"spans": [x.to_json() for x in self.spans]})

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def unsteered(self) -> Self:
        """The same prompt as a baseline."""
        return self.replace(boost=0.0, guidance=0.0, heads=None, never=(), require=())

    def under(self, schedule: Schedule) -> Self:
        """With this in the place of its alpha, schedule or default. The anchor stays as it is."""
        heads = self.heads if self.heads and schedule.calibration_by(self.heads) else None
        strength = self.anchor_strength
        return self.replace(alpha=None, schedule=schedule, heads=heads, anchor_alpha=strength)

    @property
    def prefixes(self) -> tuple[Prefix | None, ...]:
        """One for each branch of the method."""
        return tuple(self.method.branches()) if self.method else (self.prefix or self.system,)

    def is_chat(self, prompt: object) -> bool:
        """Whether the row with this text or list of messages is laid out as a chat."""
        return self.chat or not isinstance(prompt, str)

    def has_rule(self, prompt: str | Messages) -> bool:
        """Whether the row has a system message, examples or a named span."""
        has_system = systems_of(prompt) or (self.is_chat(prompt) and self.texts())
        return bool(self.spans or self.examples or has_system)

    def texts(self) -> list[str]:
        return [prefix for prefix in self.prefixes if isinstance(prefix, str)]

    @property
    def names_schedule(self) -> bool:
        return self.schedule is not None or self.alpha is not None

    @property
    def anchor_strength(self) -> float | None:
        """None if there is no anchor."""
        if not self.anchor and self.anchor_alpha is None:
            return None
        choices = self.anchor_alpha, self.alpha, values.DEFAULT_ALPHA
        return next(alpha for alpha in choices if alpha is not None)

    def schedule_of(self, prompt: str | Messages) -> Schedule:
        """That of the row's rule, or else of its prefix."""
        return self._schedule_for(self.has_rule(prompt))

    @property
    def schedule_of_prefix(self) -> Schedule:
        return self._schedule_for(is_rule=False)

    def _schedule_for(self, is_rule: bool) -> Schedule:
        """For a system message or a named span with none of its own, or else for a prefix."""
        method = self.method or Prompt()
        if self.names_schedule:
            return self._adjusted(self.schedule or LengthAware(self.alpha or 0.0))
        if self.heads is not None:
            return self._adjusted(RuleBias())
        # To a method that combines branches, a system message is one more prefix.
        is_rule = is_rule and not combines(method)
        return self._adjusted(self.rule_default if is_rule else method.default_schedule)

    def targets(self) -> Targets:
        for_rules = self._schedule_for(is_rule=True)
        prefix, system = self.target(self.schedule_of_prefix), self.target(for_rules)
        named = tuple(
            self.target(self._adjusted(span.schedule) if span.schedule else for_rules, span.boost)
            for span in self.spans or ()
        )
        anchor = None
        if (strength := self.anchor_strength) is not None:
            anchor = self.target(LengthAware(strength))._replace(guidance=0.0)
        implied = (prefix, system) if self.spans is None else (Target(), Target())
        return Targets(prefix, *implied, Target() if self.spans == () else system, named, anchor)

    def target(self, schedule: Schedule, own_boost: float = 1.0) -> Target:
        boost = own_boost * self.boost
        schedule = schedule.for_suppressing() if boost < 0 else schedule
        terms = schedule.lowered().terms
        sizes = abs(boost), max(abs(terms.constant), abs(terms.alpha), terms.floor_alpha)
        if max(*sizes, sizes[0] * sizes[1], self.guidance) > _LARGEST:
            raise ValueError(
                "a boost, an alpha or a bias, their product and guidance must lie within "
                f"±{_LARGEST:g}"
            )
        guidance = self.guidance if own_boost > 0 and self.boost >= 0 else 0.0
        return Target(schedule if boost else OFF, boost, guidance)

    def _adjusted(self, schedule: Any) -> Schedule:
        given = {"prefill": self.prefill, "echo_guard": self.echo_guard}
        changes = {name: value for name, value in given.items() if value is not None}
        adjusted: Schedule = dataclasses.replace(schedule, **changes) if changes else schedule
        return adjusted


def _is_by_row(name: str, value: Any) -> bool:
    """Where a row's own value is a list, that for all rows is a list of lists."""
    if not values.is_list(value := values.plain(value)):
        return False
    has_lists = len(value) > 0 and all(x is None or values.is_list(x) for x in value)
    return has_lists if name in ("spans", "never", "examples", "require") else name in _ONE_A_ROW
