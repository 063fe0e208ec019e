"""From the flags, or from what an unfinished results file records, to a schedule."""

import json
from dataclasses import dataclass
from typing import Any

from lapa2_ext.control.schedules import BUILT_IN, Schedule

_BY_NAME = {kind.__name__: kind for kind in BUILT_IN}
_DEFAULT = "HeadFloor"


@dataclass(frozen=True)
class ScheduleFlags:
    floor: float | None = None
    alpha: float | None = None
    bias: float | None = None
    echo_guard: bool | None = None
    prefill: bool = False

    def __post_init__(self) -> None:
        given = [flag for flag in ("floor", "alpha", "bias") if getattr(self, flag) is not None]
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

    def schedule(self) -> Schedule:
        return schedule_from({"name": _DEFAULT} | self.fields)

    def agreeing(self, recorded: Any) -> dict[str, Any] | None:
        """The recorded fields, unless a flag contradicts them. A table holds them as JSON."""
        try:
            fields = dict(json.loads(recorded) if isinstance(recorded, str) else recorded)
            whole = fields_of(schedule_from(fields))
        except (LookupError, TypeError, ValueError):
            raise ValueError(
                f"cannot resume: this release does not know the schedule {recorded}"
            ) from None
        return fields if self.fields.items() <= whole.items() else None


def schedule_from(fields: dict[str, Any]) -> Schedule:
    """Older files lack a newer field, so its default must be the behaviour before it."""
    arguments = dict(fields)
    return _BY_NAME[arguments.pop("name")](**arguments)


def fields_of(schedule: Schedule) -> dict[str, Any]:
    return {"name": type(schedule).__name__, **vars(schedule)}
