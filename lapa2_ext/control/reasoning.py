"""Telling a reply's reasoning from its answer, by the markers that reasoning models write."""

import re

_NAME = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_OPENING = rf"<{_NAME}>|\[THINK\]|<\|START_THINKING\|>|<\|channel>|<\|channel\|>analysis"
_CLOSING = re.compile(
    rf"(?:</{_NAME}>|\[/THINK\]|<channel\|>|<\|channel\|>final[^<]*(?:<\|constrain\|>[^<]*)?"
    r"<\|message\|>|<\|END_THINKING\|>(?:\s*<\|START_RESPONSE\|>)?)\s*"
)


def reasoning_in(reply: str, prompt: str = "") -> str:
    """The reply's start, up to its answer. A template may open the reasoning in the `prompt`, so
    its end is enough. One that was cut off is the whole reply."""
    if closing := _CLOSING.search(reply):
        opening = re.search(_OPENING, reply[: closing.start()])
        is_quoted = opening and reply[: opening.start()].strip()
        return "" if is_quoted else reply[: closing.end()]
    is_open = re.match(rf"\s*(?:{_OPENING})", reply) or re.search(rf"(?:{_OPENING})\s*\Z", prompt)
    return reply if is_open else ""
