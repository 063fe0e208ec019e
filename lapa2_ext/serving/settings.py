"""From a request's settings, as JSON gives them, to a `Steering`."""

import dataclasses
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from lapa2_ext.control import values
from lapa2_ext.control.schedules import Constant, HeadFloor, LengthAware, RuleGain, Schedule
from lapa2_ext.control.spans import Span
from lapa2_ext.control.steering import Steering, steering_of_rows
from lapa2_ext.serving.biases import MAX_SPANS

_SCHEDULES = {kind.__name__: kind for kind in (LengthAware, Constant, HeadFloor, RuleGain)}
_NOT_HERE = {
    "guidance": "guidance cannot run in vLLM, since it needs a second query for each token",
    "heads": "heads are the server's: start it with --heads",
    "ShareFloor": "ShareFloor cannot run in vLLM, since it needs a second pass; use HeadFloor",
}


class Settings(NamedTuple):
    steering: Steering
    prefill: bool | None  # if given, it replaces that of every schedule


def parse(given: Any, server_boost: float | None = None, has_heads: bool = False) -> Settings:
    """Raises ValueError with the cause. A request's own boost replaces the server's."""
    fields = _fields("lapa2", given, ("spans", "boost", "alpha", "schedule", "prefill", "never"))
    spans, prefill = fields.get("spans"), fields.get("prefill")
    if spans is not None:
        spans = spans if isinstance(spans, list | tuple) else [spans]
        if len(spans) > MAX_SPANS:
            raise ValueError(f"a request has {len(spans)} spans; in vLLM the limit is {MAX_SPANS}")
        spans = [*map(_span, spans)]
    boost = fields.get("boost", 1.0 if server_boost is None else server_boost)
    is_default = fields.get("alpha") is None and fields.get("schedule") is None
    (steering,) = steering_of_rows(
        never=values.never("never", fields.get("never")),
        heads=(has_heads and is_default) or None,
        spans=spans,
        boost=values.number("boost", boost),
        alpha=values.optional_number("alpha", fields.get("alpha")),
        schedule=_schedule(fields.get("schedule")),
        anchor=False,
        anchor_alpha=None,
        prefix=None,
    )(1)
    return Settings(steering, None if prefill is None else values.flag("prefill", prefill))


def _fields(name: str, given: Any, known: Collection[str]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ValueError(f"{name} must be an object, not {reprlib.repr(given)}")
    for key in given:
        if key not in known:
            unknown = f"{name} has no setting {reprlib.repr(key)}; it has {', '.join(known)}"
            raise ValueError(_NOT_HERE.get(key, unknown))
    return dict(given)


def _span(given: Any) -> Span:
    if isinstance(given, str):
        return Span(given)
    given = vars(given) if isinstance(given, Span) else given
    fields = _fields("a span", given, [field.name for field in dataclasses.fields(Span)])
    fields["schedule"] = _schedule(fields.get("schedule"))
    return Span(**fields)


def _schedule(given: Any) -> Schedule | None:
    """A schedule is its name, or an object with that name and the arguments of its class."""
    if given is None:
        return None
    if isinstance(given, Schedule):
        given = {"name": type(given).__name__, **vars(given)}
    fields = dict(given) if isinstance(given, Mapping) else {"name": given}
    if (kind := _SCHEDULES.get(name := str(fields.pop("name", None)))) is None:
        unknown = (
            f"a schedule's name must be one of {', '.join(_SCHEDULES)}, not {reprlib.repr(name)}"
        )
        raise ValueError(_NOT_HERE.get(name, unknown))
    _fields(name, fields, [field.name for field in dataclasses.fields(kind)])
    if fields.get("echo_guard") is not None:
        values.flag("echo_guard", fields["echo_guard"])
    if kind is Constant and "value" not in fields:
        raise ValueError("Constant needs a value")
    schedule: Schedule = kind(**fields)
    return schedule
