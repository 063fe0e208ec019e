"""A record's own chat, spans and numbers. In a table each is a text, and a list is JSON."""

import contextlib
import json
import re
import reprlib
import warnings
from collections.abc import Sequence
from typing import Any

from lapa2_ext.control import values
from lapa2_ext.control.messages import SYSTEM_ROLES, Messages, checked_messages, words_of
from lapa2_ext.control.spans import Span, row_of_spans
from lapa2_ext.records.source import Record

_LIKE_JSON = re.compile(r"""\s*(\[\s*[\]{"'“]|{\s*["'“])""")
_SPAN_KEYS = ("text", "boost", "message")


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


def last_question(prompt: str | Messages) -> str:
    return prompt if isinstance(prompt, str) else "".join(words_of(prompt, "user")[-1:])


def systems_of(prompt: str | Messages) -> list[str]:
    return [] if isinstance(prompt, str) else words_of(prompt, *SYSTEM_ROLES)


def spans_of(record: Record, flags: Sequence[str] | None) -> tuple[Span, ...] | None:
    """Its own take the place of the flags'."""
    if (own := given(record, "spans")) is None:
        return row_of_spans(flags or None)
    own = _parsed("spans", own)
    return row_of_spans([*map(_span, own if isinstance(own, list) else [own])])


def span_fields(span: Span) -> dict[str, Any]:
    return {key: value for key in _SPAN_KEYS if (value := getattr(span, key)) is not None}


def _span(item: Any) -> Span:
    if isinstance(item, str):
        return Span(item)
    if not isinstance(item, dict) or not item.keys() <= {*_SPAN_KEYS}:
        raise ValueError(
            f"a span must be a text, or an object with some of {', '.join(_SPAN_KEYS)}; "
            f"not {reprlib.repr(item)}"
        )
    boost = number("boost", item.get("boost"))
    return Span(
        item.get("text"), boost=1.0 if boost is None else boost, message=item.get("message")
    )


def _parsed(name: str, value: Any) -> Any:
    if not (isinstance(value, str) and _LIKE_JSON.match(value)):
        return value
    try:
        return json.loads(value)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"the {name} are not valid JSON ({error})") from None
