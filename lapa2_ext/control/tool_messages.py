"""Tool calls and results as clients send them, in the form that transformers' templates take."""

import contextlib
import json
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lapa2_ext.control import values
from lapa2_ext.control.messages import WORDED, Messages, text_of

_REASONING = ("thinking", "redacted_thinking", "reasoning")  # parts that a template may leave out


def in_common_form(number: int, message: dict[str, Any]) -> Messages:
    """A call is an item of `tool_calls` whose arguments are an object, and a result is a message.
    OpenAI sends the arguments as a JSON text, and Anthropic sends calls and results as parts."""
    parts = message["content"] if isinstance(message.get("content"), list) else []
    results = [_result(number, x) for x in parts if _kind(x) == "tool_result"]
    calls = [_call(number, x) for x in parts if _kind(x) == "tool_use"]
    others = [x for x in parts if _kind(x) not in ("tool_result", "tool_use")]
    for part in others if message["role"] != "tool" else ():
        if _kind(part) not in _REASONING and not any(key in part for key in WORDED):
            raise ValueError(
                f"message {number} has a part of the type {_kind(part)!r}, which holds no text"
            )
    if results or calls:
        message = message | {"content": others or ""}
    if function := message.get("function_call"):  # as OpenAI's older clients send one
        calls.append({"type": "function", "function": function})
    if calls:
        message = message | {"tool_calls": [*(message.get("tool_calls") or ()), *calls]}
    if given := message.get("tool_calls"):
        if not values.is_list(given) or not all(isinstance(x, Mapping) for x in given):
            raise ValueError(f"the tool_calls of message {number} must be a list of objects")
    elif "tool_calls" in message:  # a template may ask only whether the key is there
        message = {key: x for key, x in message.items() if key != "tool_calls"}
    return results + with_calls([message], _parsed) * bool(others or not results)


def with_calls(messages: Messages, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Messages:
    """A copy, with `change` applied to the name and the arguments of each call."""

    def changed(call: dict[str, Any]) -> dict[str, Any]:
        is_nested = isinstance(call.get("function"), Mapping)
        return {**call, "function": change({**call["function"]})} if is_nested else change({**call})

    return [
        x | {"tool_calls": [*map(changed, x["tool_calls"])]} if x.get("tool_calls") else x
        for x in messages
    ]


def has_call(message: dict[str, Any]) -> bool:
    return any(x.get("tool_calls") for x in in_common_form(0, message))


def functions_in(message: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    return (call.get("function") or call for call in message.get("tool_calls") or ())


def as_json_text(function: dict[str, Any]) -> dict[str, Any]:
    """For a template that takes the arguments as OpenAI sends them."""
    if isinstance(arguments := function.get("arguments"), Mapping):
        function["arguments"] = json.dumps(arguments, ensure_ascii=False, default=str)
    return function


def _parsed(function: dict[str, Any]) -> dict[str, Any]:
    """A model may have written arguments that are no JSON. They stay a text."""
    if isinstance(text := function.get("arguments"), str):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(arguments := json.loads(text.strip() or "{}"), dict):
                function["arguments"] = arguments
    return function


def _kind(part: Any) -> object:
    return part.get("type") if isinstance(part, Mapping) else None


def _call(number: int, part: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(part.get("name"), str):
        raise ValueError(f"a tool_use in message {number} has no name: {reprlib.repr(part)}")
    function = {"name": part["name"], "arguments": part.get("input") or {}}
    return {"id": part.get("id"), "type": "function", "function": function}


def _result(number: int, part: Mapping[str, Any]) -> dict[str, Any]:
    content = part.get("content") or ""
    for inner in content if values.is_list(content) else ():
        if not isinstance(inner, str) and _kind(inner) != "text":
            raise ValueError(
                f"a tool_result in message {number} holds {_kind(inner)!r}, which is no text"
            )
    content = text_of(part) if values.is_list(content) else content
    return {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": content}
