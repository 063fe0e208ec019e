"""A chat as users give it: a list of messages."""

import reprlib
from collections.abc import Mapping
from typing import Any

from lapa2_ext.control import values

Messages = list[dict[str, Any]]

SYSTEM_ROLES = ("system", "developer")


def checked_messages(value: Any) -> Messages:
    """A copy, in which a content that came as parts of text is one text."""
    if not values.is_list(value) or not value:
        raise ValueError(
            f"a prompt must be a text or a list of messages, not {reprlib.repr(value)}"
        )
    return [_checked(number, message) for number, message in enumerate(value)]


def words_of(messages: Messages, *roles: str) -> list[str]:
    """The contents of the messages with these roles."""
    return [x["content"] for x in messages if x["role"] in roles and x.get("content")]


def _checked(number: int, message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(
            f"message {number} must have a role and a content, not {reprlib.repr(message)}"
        )
    role, content = message["role"], message.get("content")
    if role != role.strip().lower() or not role:  # a template would drop it, or pass it on as it is
        raise ValueError(f"message {number} has the role {role!r}; write one such as 'user'")
    if isinstance(content, list) and all(isinstance(x, Mapping) and "text" in x for x in content):
        return {**message, "content": "".join(str(part["text"]) for part in content)}
    is_data = role == "tool" and content is not None
    if not (isinstance(content, str) or is_data or (content is None and message.get("tool_calls"))):
        raise ValueError(
            f"the content of message {number} must be a text, not {reprlib.repr(content)}"
        )
    return dict(message)
