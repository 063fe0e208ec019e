"""A chat as users give it: a list of messages, each with a text, a list of parts or no content."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from lapa2_ext.control import values

Messages = list[dict[str, Any]]

SYSTEM_ROLES = ("system", "developer")
WORDED = ("text", "refusal")  # the keys under which a part has words. Reasoning is not among them

_MEDIA = re.compile("image|audio|video|file|embeds")


def checked_messages(value: Any) -> Messages:
    """A copy."""
    if not values.is_list(value) or not value:
        raise ValueError(
            f"a prompt must be a text or a list of messages, not {reprlib.repr(value)}"
        )
    return [_checked(number, message) for number, message in enumerate(value)]


def checked_examples(name: str, value: Any) -> tuple[dict[str, Any], ...]:
    """Whole turns, which can stand between a system message and a chat's own."""
    if not values.is_list(value := () if value is None else value):
        raise ValueError(f"{name} must be a list of messages, not {reprlib.repr(value)}")
    try:
        messages = checked_messages(value) if value else []
    except ValueError as error:
        raise ValueError(f"in {name}, {error}") from None
    roles = [message["role"] for message in messages]
    if {*roles} & {*SYSTEM_ROLES}:
        raise ValueError(f"{name} cannot hold a system message; they go after the chat's own")
    if roles and (roles[0], roles[-1]) != ("user", "assistant"):
        raise ValueError(f"{name} must start with a user's message and end with an assistant's")
    return tuple(messages)


def first_turn(messages: Sequence[Mapping[str, Any]]) -> int:
    """The number of the first message after the opening system messages."""
    turns = (i for i, message in enumerate(messages) if message.get("role") not in SYSTEM_ROLES)
    return next(turns, len(messages))


def with_examples(
    messages: Messages, examples: Sequence[Mapping[str, Any]]
) -> tuple[Messages, slice]:
    """The chat as the model reads it, and where the examples lie in it."""
    first = first_turn(messages)
    joined = [*messages[:first], *map(dict, examples), *messages[first:]]
    return joined, slice(first, first + len(examples))


def with_rule_repeated(messages: Sequence[dict[str, Any]], rule: str) -> list[dict[str, Any]]:
    """With the rule once more, after the user's last message."""
    last = max((i for i, x in enumerate(messages) if x["role"] == "user"), default=None)
    if last is None:
        return [*messages, {"role": "user", "content": rule}]
    repeated = {**messages[last], "content": f"{text_of(messages[last])}\n\n{rule}"}
    return [*messages[:last], repeated, *messages[last + 1 :]]


def text_of(message: Mapping[str, Any]) -> str:
    if not values.is_list(content := message.get("content")):
        return content if isinstance(content, str) else ""
    parts = (x if _is_part(x) else {"text": x} for x in message["content"])
    return "".join(x[key] for x in parts for key in WORDED if isinstance(x.get(key), str))


def words_of(messages: Sequence[Mapping[str, Any]], *roles: str) -> list[str]:
    """The texts of the messages with these roles, except blank ones."""
    return [text for x in messages if x.get("role") in roles and (text := text_of(x)).strip()]


def last_question(prompt: str | Messages) -> str:
    return prompt if isinstance(prompt, str) else "".join(words_of(prompt, "user")[-1:])


def systems_of(prompt: str | Messages) -> list[str]:
    return [] if isinstance(prompt, str) else words_of(prompt, *SYSTEM_ROLES)


def with_texts(messages: Messages, every_part: bool = False) -> Messages:
    """With one text for each list of text parts, or for each list of any parts."""

    def is_joined(content: Any) -> bool:
        is_parts = isinstance(content, list) and all(map(_is_part, content))
        return is_parts and all("text" in x or (every_part and "type" in x) for x in content)

    return [x | {"content": text_of(x)} if is_joined(x.get("content")) else x for x in messages]


def with_parts(messages: Messages) -> Messages:
    """With a list of one part for each text."""
    return [
        x | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else x
        for x in messages
        for text in [x.get("content")]
    ]


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping)


def _checked(number: int, message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(
            f"message {number} must have a role and a content, not {reprlib.repr(message)}"
        )
    role, content = message["role"], message.get("content")
    if role != role.strip().lower() or not role:  # a template would drop it, or pass it on as it is
        raise ValueError(f"message {number} has the role {role!r}; write one such as 'user'")
    if role == "tool" and "content" in message:  # which may be any data
        return dict(message)
    if isinstance(content, list | tuple):
        parts = [{"type": "text", "text": x} if isinstance(x, str) else x for x in content]
        if all(_is_part(x) and not _MEDIA.search(str(x.get("type"))) for x in parts):
            return {**message, "content": parts}
    is_null = content is None and ("content" in message or role == "assistant")
    if isinstance(content, str) or is_null:
        return dict(message)
    raise ValueError(f"the content of message {number} must be a text, not {reprlib.repr(content)}")
