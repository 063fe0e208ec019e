"""Finding a chat's messages in its text, whatever the template, its options and the tools add.

The chat is rendered twice: as it is, and with marks around each message's words.
"""

import copy
import itertools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from lapa2_ext.control.messages import WORDED, Messages, text_of
from lapa2_ext.control.reasoning import reasoning_in
from lapa2_ext.prompts.locator import Message, common_end, common_start

OPEN, CLOSE, TYPED = "<", ">", "="  # the last stands before a special token's name
Places = list[tuple[str, int, int]]  # a mark's kind, its number, and the characters before it


class DroppedMessage(ValueError):
    pass


class Marks:
    """They are random, so no user can type one."""

    def __init__(self) -> None:
        # Digits and punctuation survive whatever a template does to a text: JSON, repr, upper case.
        self._lead = f"@{secrets.randbelow(10**12)}"

    def mark(self, kind: str, number: int = 0) -> str:
        return f"{self._lead}{kind}{number}@"

    def around(self, messages: Messages) -> Messages:
        marked = copy.deepcopy(messages)
        for number, message in enumerate(marked):
            if worded := _worded(message):
                (first, key), (last, last_key) = worded[0], worded[-1]
                lead, words, tail = first[key].partition(first[key].strip())
                first[key] = lead + self.mark(OPEN, number) + words + tail
                lead, words, tail = last[last_key].partition(last[last_key].strip())
                last[last_key] = lead + words + self.mark(CLOSE, number) + tail
        return marked

    def places(self, marked: str, text: str) -> Places | None:
        """None unless `marked` is `text` with marks. White space is not counted, because a mark
        keeps a template from trimming it."""
        pieces = re.split(rf"{self._lead}([<>=])(\d+)@", marked)
        if squeezed("".join(pieces[::3])) != squeezed(text):
            return None
        counts = itertools.accumulate(len(squeezed(piece)) for piece in pieces[::3])
        return [*zip(pieces[1::3], map(int, pieces[2::3]), counts, strict=False)]

    def require_all(self, messages: Messages, marked: str) -> None:
        """A template may leave out reasoning, and the words that come with a tool call."""
        kept = {*map(int, re.findall(rf"{self._lead}[<>](\d+)@", marked))}
        for number, message in enumerate(messages):
            words = text_of(message)
            if message["role"] == "assistant":
                words = "" if message.get("tool_calls") else words.removeprefix(reasoning_in(words))
            if words.strip() and _worded(message) and number not in kept:
                raise DroppedMessage(
                    f"the chat template leaves out the {message['role']} message (message "
                    f"{number}), so the model would never read it"
                )

    def found(self, messages: Messages, marked: str, text: str) -> list[Message]:
        """Where the messages lie in a `text` that others have rendered."""
        if (places := self.places(marked, text)) is None:
            raise ValueError(
                "the messages cannot be found in the prompt: it was cut short, or the chat "
                "template rewrites them"
            )
        self.require_all(messages, marked)
        return located(messages, words_at(messages, places, text), text)


def words_at(messages: Messages, places: Places, text: str) -> list[tuple[int, int]]:
    """Each message's words, in visible characters."""
    firsts, visible = {(kind, n): count for kind, n, count in reversed(places)}, squeezed(text)
    return [
        _words(message, firsts.get((OPEN, n)), firsts.get((CLOSE, n)), visible)
        for n, message in enumerate(messages)
    ]


def located(messages: Messages, parts: Sequence[tuple[int, int]], text: str) -> list[Message]:
    visible, found = visible_in(text), []
    for message, (start, stop) in zip(messages, parts, strict=True):
        own = visible[start : min(stop, len(visible) - 1)]
        found.append(Message(message["role"], range(own[0], own[-1] + 1) if own else range(0)))
    return found


def squeezed(text: str) -> str:
    return "".join(text.split())


def visible_in(text: str) -> list[int]:
    """Where each character lies that is not white space, and then the text's end."""
    return [*(at for at, character in enumerate(text) if not character.isspace()), len(text)]


def _worded(message: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Each place with words, as the message or one of its parts, and the key there."""
    places = [(message, "content")]
    if isinstance(content := message.get("content"), list):
        places = [*itertools.product((x for x in content if isinstance(x, dict)), WORDED)]
    return [(x, key) for x, key in places if isinstance(x.get(key), str) and x[key].strip()]


def _words(
    message: Mapping[str, Any], start: int | None, stop: int | None, text: str
) -> tuple[int, int]:
    """A template may keep only one end of a message, as when it drops a reply's reasoning."""
    words = squeezed(text_of(message))
    if start is None:
        stop = stop or 0
        return stop - len(common_end(words, text[max(stop - len(words), 0) : stop])), stop
    if stop is None:
        stop = start + len(common_start(words, text[start : start + len(words)]))
    return start, stop
