"""From the flags, or from what an unfinished results file records, to a schedule."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lapa2_ext.control.methods import Method
from lapa2_ext.control.schedules import BUILT_IN, Schedule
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
        prefix, rule = map(self._adjusted, default_schedules(method, self.heads is not None))
        return prefix, rule

    def _adjusted(self, default: Any) -> Any:
        own = {name: x for name, x in self.fields.items() if name in vars(default)}
        return dataclasses.replace(default, **own)

    def agreeing(self, recorded: Any) -> dict[str, Any] | None:
        """The recorded fields, unless a flag contradicts them or they are the present default's. A
        table holds them as JSON."""
        try:
            fields = dict(json.loads(recorded) if isinstance(recorded, str) else recorded)
            if fields.get(BY_DEFAULT):
                return None
            whole = fields_of(schedule_from(fields))
        except (LookupError, TypeError, ValueError):
            raise ValueError(
                f"cannot resume: this release does not know the schedule {recorded}"
            ) from None
        return fields if self.heads is None and self.fields.items() <= whole.items() else None


def schedule_from(fields: dict[str, Any]) -> Schedule:
    """Older files lack a newer field, so its default must be the behaviour before it."""
    arguments = dict(fields)
    return _BY_NAME[arguments.pop("name")](**arguments)


def fields_of(schedule: Schedule) -> dict[str, Any]:
    return {"name": type(schedule).__name__, **vars(schedule)}
