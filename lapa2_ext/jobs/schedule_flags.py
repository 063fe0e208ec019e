"""From the flags, or from what an unfinished results file records, to a schedule."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lapa2_ext.control.methods import Method
from lapa2_ext.control.schedules import BUILT_IN, RuleBias, RuleGain, Schedule
from lapa2_ext.control.steering import default_schedules

_BY_NAME = {kind.__name__: kind for kind in BUILT_IN}
# In a recorded schedule: each row had the default for its kind, a prefix's or a rule's.
BY_DEFAULT = "default"


@dataclass(frozen=True)
class ScheduleFlags:
    floor: float | None = None
    alpha: float | None = None
    bias: float | None = None
    echo_guard: bool | None = None
    prefill: bool = False
    heads: Path | None = None
    rule_default: Schedule | None = None  # that of the release which began the job

    def __post_init__(self) -> None:
        flags = ("floor", "alpha", "bias", "heads")
        given = [flag for flag in flags if getattr(self, flag) is not None]
        if len(given) > 1:
            raise ValueError(f"give --{given[0]} or --{given[1]}, not both")

    @property
    def fields(self) -> dict[str, Any]:
        """Those of the schedule that the flags decide."""
        fields: dict[str, Any] = {"echo_guard": self.echo_guard, "prefill": self.prefill}
        for name, field, value in (
            ("ShareFloor", "floor", self.floor),
            ("LengthAware", "alpha", self.alpha),
            ("Constant", "value", self.bias),
        ):
            fields |= {} if value is None else {"name": name, field: value}
        return {name: value for name, value in fields.items() if value is not None}

    @property
    def names_one(self) -> bool:
        return "name" in self.fields

    def schedules(self, method: Method | None = None) -> tuple[Schedule, Schedule]:
        """For a prefix, and for a rule."""
        if self.names_one:
            return (schedule_from(self.fields),) * 2
        prefix, rule = default_schedules(method, self.heads is not None)
        rule = (rule._has_gain and self.rule_default) or rule
        return self._adjusted(prefix), self._adjusted(rule)

    def _adjusted(self, default: Any) -> Any:
        own = {name: x for name, x in self.fields.items() if name in vars(default)}
        return dataclasses.replace(default, **own)

    def agreeing(self, recorded: dict[str, Any]) -> dict[str, Any] | None:
        """The recorded fields, unless a flag contradicts them or they are a default's."""
        if recorded.get(BY_DEFAULT) or self.heads is not None:
            return None
        whole = fields_of(_known_schedule(recorded))
        return recorded if self.fields.items() <= whole.items() else None

    def under_default(self, recorded: dict[str, Any]) -> "ScheduleFlags":
        """With the default for rules that the file records, if it records one."""
        if not (recorded.get(BY_DEFAULT) and is_for_rules(recorded)):
            return self
        if "heads" in recorded and self.heads is None:
            raise ValueError(
                "cannot resume: the job began with calibrated heads, so give their file as "
                "--heads; CHANGELOG.md says where to find those that used to ship"
            )
        fields = {name: x for name, x in recorded.items() if name not in (BY_DEFAULT, "heads")}
        return dataclasses.replace(self, rule_default=_known_schedule(fields))


def recorded_fields(recorded: Any) -> dict[str, Any]:
    """A table holds them as JSON."""
    try:
        return dict(json.loads(recorded) if isinstance(recorded, str) else recorded)
    except (TypeError, ValueError):
        raise _unknown(recorded) from None


def is_for_rules(recorded: dict[str, Any]) -> bool:
    return recorded.get("name") in (RuleBias.__name__, RuleGain.__name__)


def _known_schedule(recorded: dict[str, Any]) -> Schedule:
    try:
        return schedule_from(recorded)
    except (LookupError, TypeError, ValueError):
        raise _unknown(recorded) from None


def _unknown(recorded: Any) -> ValueError:
    return ValueError(f"cannot resume: this release does not know the schedule {recorded}")


def schedule_from(fields: dict[str, Any]) -> Schedule:
    """Older files lack a newer field, so its default must be the behaviour before it."""
    arguments = dict(fields)
    return _BY_NAME[arguments.pop("name")](**arguments)


def fields_of(schedule: Schedule) -> dict[str, Any]:
    return {"name": type(schedule).__name__, **vars(schedule)}
