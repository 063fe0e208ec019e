"""From an input record and the flags to its `Steering`, and to the lines that record it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lapa2_ext.control.messages import Messages, last_question, systems_of, with_texts
from lapa2_ext.control.schedules import Constant, ShareFloor, schedule_to_json
from lapa2_ext.control.steering import Steering
from lapa2_ext.engine.engine import Engine
from lapa2_ext.engine.sequence import RequestGroup
from lapa2_ext.hf.head_files import load_heads
from lapa2_ext.jobs import cells, recorded
from lapa2_ext.jobs.method_flags import MethodFlags
from lapa2_ext.records.columns import ROW_SETTINGS
from lapa2_ext.records.results import Line, passed_values, with_input_fields
from lapa2_ext.records.source import Record, blaming


def steering_of_flags(
    floor: float | None = None,
    alpha: float | None = None,
    bias: float | None = None,
    heads: Path | None = None,
    prefill: bool = False,
    span: list[str] | None = None,
    **settings: Any,
) -> Steering:
    """The other flags are settings of the same names."""
    choices = {"floor": floor, "alpha": alpha, "bias": bias, "heads": heads}
    if len(given := [flag for flag, value in choices.items() if value is not None]) > 1:
        raise ValueError(f"give --{given[0]} or --{given[1]}, not both")
    if floor is not None:
        settings["schedule"] = ShareFloor(floor)
    if bias is not None:
        settings["schedule"] = Constant(bias)
    settings |= {"heads": heads and load_heads(heads), "prefill": prefill or None}
    settings["spans"] = span or None
    return Steering(alpha=alpha, **settings)


@dataclass(frozen=True)
class InputRow:
    record: Record
    prompt: str | Messages
    steering: Steering
    shown: Line  # the settings that its lines record
    passed: Line  # the record's other fields

    def prepare(self, engine: Engine) -> RequestGroup:
        with blaming(self.record.place):
            return engine.prepare(self.prompt, self.steering)

    def identity(self) -> bytes:
        """Released files hold a hash of this, so a row without spans or a boost must keep it."""
        prompt = self.shown.get("messages", self.prompt)
        parts = [prompt, self.steering.texts(), self.steering.chat, self.shown["alpha"]]
        own = [self.shown[name] for name in ("spans", "boost") if name in self.shown]
        return json.dumps([*parts, passed_values(self.passed), *own], sort_keys=True).encode()

    def blank_lines(self, group: RequestGroup, samples: int, settings: Line) -> list[Line]:
        unboosted: Line = (
            {} if any(x.spans for x in group.requests) else {"alpha": 0.0, "schedule": None}
        )
        shown = self.shown | unboosted | settings
        calibrations = (x.calibration for request in group.requests for x in request.spans)
        if calibration := next(filter(None, calibrations), None):
            shown["schedule"] = shown["schedule"] | {recorded.HEADS: calibration[0].digest}
        prompt = last_question(self.prompt)
        own = ({"prompt": prompt, "text": "", "sample": n} for n in range(samples))
        return [with_input_fields(line | shown, self.passed) for line in own]


@dataclass(frozen=True)
class RowFlags:
    """The flags that steer each row. A record's own settings take the place of theirs."""

    method: MethodFlags
    steering: Steering
    has_rules: bool = False  # some row has a system message or a named span
    earlier: Line | None = None  # in a job that resumes, the schedule that it records

    def row(self, record: Record) -> InputRow:
        with blaming(record.place):
            prompt, own, method = cells.prompt_of(record), cells.settings_of(record), self.method
            if systems_of(prompt) and method.name == "prompt":
                method = method.without_system()  # the chat's own takes the place of the flag
            method = method.with_own(*(cells.given(record, x) for x in ("prefix", "system")))
            has_schedule = "alpha" in own or "schedule" in own
            changes = dict.fromkeys(("alpha", "schedule", "heads", "echo_guard") * has_schedule)
            changes |= own | {"never": (*self.steering.never, *own.get("never", ()))}
            changes["require"] = (*self.steering.require, *cells.checks_of(record, "require"))
            if examples := cells.examples_of(record):
                changes["examples"] = examples
            if method.system or not isinstance(prompt, str):
                changes["chat_data"] = cells.chat_data_of(record)
            steering = self.steering.replace(
                method=method.built, chat=bool(method.system) or self.steering.chat, **changes
            )

        schedule = schedule_to_json(steering.schedule_of(prompt))
        if "schedule" in own:
            schedule[recorded.OWN] = True
        elif not steering.names_schedule and (self.has_rules or steering.heads):
            schedule[recorded.BY_DEFAULT] = True
        if (earlier := None if has_schedule else self.earlier) is not None and (
            resumed := recorded.resumed(steering, prompt, earlier)
        ):
            steering, schedule = (
                resumed,
                recorded.without_marks(earlier, [recorded.HEADS, recorded.REVISION]),
            )
        schedule = recorded.with_revision(schedule)
        alpha = (
            None if schedule["echo_guard"] else steering.alpha
        )  # only a schedule records a guard

        anchor, given = steering.anchor_strength, steering.to_json()
        shown = method.fields() | {"alpha": alpha, "schedule": schedule if alpha is None else None}
        shown |= {"anchor": anchor is not None, "anchor_alpha": anchor}
        given |= {"boost": steering.boost} if "boost" in own else {}
        given |= {} if isinstance(prompt, str) else {"messages": with_texts(prompt)}
        optional: tuple[str, ...] = ("messages", "spans", "boost", "prefill", "guidance", "never")
        optional += () if examples else ("examples",)  # a row's own are among its other fields
        shown |= {name: given[name] for name in optional if name in given}
        if steering.require:
            shown |= {"require": given["require"], "max_tries": steering.tries}
            shown |= {"fallback": steering.fallback, "failed": None, "tries": None}
        passed = {x: y for x, y in record.fields.items() if x not in ("prompt", *ROW_SETTINGS)}
        if cells.given(record, "messages") and cells.has_spare_prompt(record, prompt):
            passed["prompt"] = record.fields["prompt"]
        return InputRow(record, prompt, steering, shown, passed)
