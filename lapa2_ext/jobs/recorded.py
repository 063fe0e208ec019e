"""A schedule as the results record it, and going on under it whatever the default is by then."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable
from typing import Any

from lapa2_ext.control.messages import Messages
from lapa2_ext.control.schedules import RuleBias, RuleGain, Schedule, schedule_from
from lapa2_ext.control.steering import Steering
from lapa2_ext.records.results import Line

# Beside a schedule's name and arguments: each row had the default for its kind, a prefix's or a
# rule's; the schedule came from the row itself; and a hash of the calibrated heads.
BY_DEFAULT, OWN, HEADS = "default", "own", "heads"
# RuleGain's formula has changed in place. A line that the first one wrote has no revision.
REVISION, _RULE_GAIN_REVISION = "revision", 2


def with_revision(recorded: Line) -> Line:
    return (
        recorded | {REVISION: _RULE_GAIN_REVISION} if recorded["name"] == "RuleGain" else recorded
    )


def comparable(line: Line) -> Line:
    """A stored line without the revision, which may differ within one job. A table holds JSON."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        cell = line["schedule"]
        fields = dict(json.loads(cell) if isinstance(cell, str) else cell)
        return line | {"schedule": without_marks(fields, [REVISION])}
    return line


def without_marks(
    recorded: Line, marks: Iterable[str] = (BY_DEFAULT, OWN, HEADS, REVISION)
) -> Line:
    return {name: value for name, value in recorded.items() if name not in marks}


def recall(stored: Iterable[Line]) -> Line | None:
    """The job's schedule. Of several defaults, only that for rules has ever changed."""
    recorded = None
    for line in stored:  # a row with an alpha of its own records no schedule
        if cell := line.get("schedule") or line.get("content_schedule"):
            fields, schedule = _read(cell)
            recorded = recorded if fields.get(OWN) else fields
            if recorded is fields and (_is_for_rules(schedule) or not fields.get(BY_DEFAULT)):
                break
    return recorded


def resumed(steering: Steering, prompt: str | Messages, recorded: Line) -> Steering | None:
    """Under the recorded schedule; or None if that is not this row's, or a flag contradicts it."""
    stored = schedule_from(without_marks(recorded))
    if HEADS in recorded and steering.heads is None:
        raise ValueError(
            "cannot resume: the job began with calibrated heads, so give their file as "
            "--heads; CHANGELOG.md says where to find those that used to ship"
        )
    if recorded.get(BY_DEFAULT):
        steering = steering.replace(rule_default=stored) if _is_for_rules(stored) else steering
    elif steering.heads is None:
        named: Any = steering.schedule_of(prompt) if steering.names_schedule else stored
        if dataclasses.replace(named, echo_guard=stored.echo_guard) == stored:
            steering = steering.under(stored)
    return steering if steering.schedule_of(prompt) == stored else None


def _read(cell: Any) -> tuple[Line, Schedule]:
    """A table holds it as JSON."""
    try:
        fields = dict(json.loads(cell) if isinstance(cell, str) else cell)
        return fields, schedule_from(without_marks(fields))
    except (TypeError, ValueError):
        raise ValueError(f"cannot resume: this release does not know the schedule {cell}") from None


def _is_for_rules(schedule: Schedule) -> bool:
    return isinstance(schedule, RuleGain | RuleBias)
