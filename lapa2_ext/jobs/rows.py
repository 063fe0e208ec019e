"""From an input record and the flags to its steering, and to the lines that record it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lapa2_ext.control import values
from lapa2_ext.control.messages import Messages
from lapa2_ext.control.methods import Method
from lapa2_ext.control.schedules import LengthAware
from lapa2_ext.control.steering import Steering
from lapa2_ext.engine.engine import Engine, RequestGroup
from lapa2_ext.jobs import cells
from lapa2_ext.jobs.method_flags import MethodFlags
from lapa2_ext.jobs.schedule_flags import BY_DEFAULT, ScheduleFlags, fields_of, schedule_from
from lapa2_ext.records.results import Line, passed_values, with_input_fields
from lapa2_ext.records.source import Record, blaming

_OWN_FIELDS = ("prompt", "prefix", "system", "alpha", "messages", "spans", "boost")


@dataclass(frozen=True)
class InputRow:
    record: Record
    prompt: str | Messages
    method: Method
    steering: Steering
    alpha: float | None  # recorded in the place of a schedule
    shown: Line  # the settings that its lines record
    passed: Line  # the record's other fields

    def prepare(self, engine: Engine) -> RequestGroup:
        with blaming(self.record.place):
            return engine.prepare(self.prompt, self.steering)

    def identity(self) -> bytes:
        """Released files hold a hash of this, so a row without spans or a boost must keep it."""
        parts = [self.prompt, self.steering.texts(), self.steering.chat, self.alpha]
        own = [self.shown[name] for name in ("spans", "boost") if name in self.shown]
        return json.dumps([*parts, passed_values(self.passed), *own], sort_keys=True).encode()

    def lines(self, group: RequestGroup, texts: list[str], settings: Line) -> list[Line]:
        unboosted: Line = {} if group.boosted else {"alpha": 0.0, "schedule": None}
        shown = self.shown | unboosted | settings
        calibrations = (x.calibration for request in group.requests for x in request.spans)
        if calibration := next(filter(None, calibrations), None):
            shown["schedule"] = shown["schedule"] | {"heads": calibration[0].digest}
        prompt = cells.last_question(self.prompt)
        own = ({"prompt": prompt, "text": text, "sample": n} for n, text in enumerate(texts))
        return [with_input_fields(line | shown, self.passed) for line in own]


def has_rule(prompt: str | Messages, steering: Steering) -> bool:
    is_chat = steering.chat or not isinstance(prompt, str)
    return bool(steering.spans or cells.systems_of(prompt) or (is_chat and steering.texts()))


@dataclass(frozen=True)
class RowFlags:
    """The flags that steer each row. A record's own fields can replace some."""

    method: MethodFlags
    schedule_flags: ScheduleFlags
    schedule: dict[str, Any] | None  # its fields, as the lines record them; None for the default
    spans: Sequence[str] | None
    boost: float
    anchor: bool
    anchor_alpha: float | None
    guidance: float
    never: Sequence[str] | None
    has_rules: bool  # some row has a system message or a named span

    def row(self, record: Record) -> InputRow:
        with blaming(record.place):
            prompt, spans = cells.prompt_of(record), cells.spans_of(record, self.spans)
            method = self.method
            if cells.systems_of(prompt) and method.name == "prompt":
                method = method.without_system()  # the chat's own takes the place of the flag
            method = method.with_own(*(cells.given(record, x) for x in ("prefix", "system")))
            own_alpha, boost = (cells.number(x, cells.given(record, x)) for x in ("alpha", "boost"))
            alpha = self.schedule_flags.alpha if own_alpha is None else own_alpha
            prefill = self.schedule_flags.prefill
            schedules = self.schedule_flags.schedules(method.built)
            if own_alpha is not None:
                schedules = (LengthAware(own_alpha, prefill=prefill),) * 2
            elif self.schedule is not None:
                schedules = (schedule_from(self.schedule),) * 2
            steering = Steering(
                tuple(method.built.branches()),
                bool(method.system),
                spans,
                schedules[0],
                values.number("--boost", self.boost) if boost is None else boost,
                values.anchor_alpha(self.anchor, self.anchor_alpha, alpha),
                schedules[1],
                values.not_negative("--guidance", self.guidance),
                values.never("--never", self.never),
            )
        recorded = self.schedule or fields_of(schedules[has_rule(prompt, steering)])
        if self.schedule is None and (self.has_rules or self.schedule_flags.heads):
            recorded[BY_DEFAULT] = True
        alpha = None if steering.schedule.echo_guard else alpha  # only a schedule records a guard
        shown = method.fields() | {
            "alpha": alpha,
            "schedule": recorded if alpha is None else None,
        }
        shown |= {
            "anchor": steering.anchor_alpha is not None,
            "anchor_alpha": steering.anchor_alpha,
        }
        optional = {
            "messages": None if isinstance(prompt, str) else prompt,
            "spans": None if spans is None else [*map(cells.span_fields, spans)],
            "boost": None if steering.boost == 1 and boost is None else steering.boost,
            "prefill": prefill or None,
            "guidance": steering.guidance or None,
            "never": [*steering.never] or None,
        }
        shown |= {name: value for name, value in optional.items() if value is not None}
        passed = {name: x for name, x in record.fields.items() if name not in _OWN_FIELDS}
        if cells.given(record, "messages") and cells.has_spare_prompt(record, prompt):
            passed["prompt"] = record.fields["prompt"]
        return InputRow(record, prompt, method.built, steering, alpha, shown, passed)
