"""A record's own chat and settings. In a table each is a text, and a list or object is JSON."""

import contextlib
import json
import re
import reprlib
import warnings
from typing import Any

from lapa2_ext.checks.check import Check, checks_from
from lapa2_ext.control import values
from lapa2_ext.control.messages import Messages, checked_examples, checked_messages, last_question
from lapa2_ext.control.steering import Steering
from lapa2_ext.jobs import recorded
from lapa2_ext.prompts.chat import DATA
from lapa2_ext.records.columns import plain
from lapa2_ext.records.source import Record

_LIKE_JSON = re.compile(r"""\s*(\[\s*[\]{"'“]|{\s*["'“])""")


def given(record: Record, name: str) -> Any:
    value = record.fields.get(name)
    return None if isinstance(value, str) and not value.strip() else value


def number(name: str, value: Any) -> float | None:
    """A table's may have a decimal comma."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    return values.optional_number(name, value)


def prompt_of(record: Record) -> str | Messages:
    """Its `messages`, or else its prompt, which may be a list of messages too."""
    if (messages := given(record, "messages")) is None:
        prompt = record.fields.get("prompt")
        return prompt if isinstance(prompt, str) else checked_messages(prompt)
    if not isinstance(messages := _parsed("messages", messages), list):
        raise ValueError(f"messages must be a list of messages, not {reprlib.repr(messages)}")
    chat = checked_messages(messages)
    if has_spare_prompt(record, chat):
        warnings.warn(
            "a row has both messages and a prompt: the messages are the chat, "
            "and the prompt is only passed on, as input_prompt",
            stacklevel=1,
        )
    return chat


def has_spare_prompt(record: Record, prompt: str | Messages) -> bool:
    return given(record, "prompt") not in (None, prompt, last_question(prompt))


def settings_of(record: Record) -> dict[str, Any]:
    """Those of its own, as `Steering` holds them."""
    own = {name: number(name, given(record, name)) for name in ("alpha", "boost")}
    own |= {name: _parsed(name, given(record, name)) for name in ("spans", "never")}
    if isinstance(schedule := _parsed("schedule", given(record, "schedule")), dict):
        # Results may serve as input.
        schedule = None if schedule.get(recorded.BY_DEFAULT) else recorded.without_marks(schedule)
    own = {name: x for name, x in (own | {"schedule": schedule}).items() if x is not None}
    checked = Steering.from_json(own)
    return {name: getattr(checked, name) for name in own}


def checks_of(record: Record, name: str = "checks") -> list[Check]:
    checks = _parsed(name, given(record, name))
    if not isinstance(checks, str | list | dict | None):
        raise ValueError(f"{name} must be a text or a list of texts, not {reprlib.repr(checks)}")
    return checks_from(checks)


def chat_data_of(record: Record) -> dict[str, Any]:
    """Its tools and documents. A column of such a name with a plain text means something else."""
    own = {plain(name): value for name, value in record.fields.items() if plain(name) in DATA}
    data = {name: _parsed(name, value) for name, value in own.items()}
    data = {name: value for name, value in data.items() if value and isinstance(value, list | dict)}
    for name, items in data.items():
        if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
            raise ValueError(f"{name} must be a list of objects, not {reprlib.repr(items)}")
    return data


def examples_of(record: Record) -> list[Any] | None:
    """A column of that name means something else unless it holds messages."""
    for name, value in record.fields.items():
        if plain(name) == "examples" and re.search("role['\"”]", str(value)):
            return [*checked_examples("examples", _parsed("examples", value))]
    return None


def _parsed(name: str, value: Any) -> Any:
    if not (isinstance(value, str) and _LIKE_JSON.match(value)):
        return value
    try:
        return json.loads(value)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"the {name} cell is not valid JSON ({error})") from None
