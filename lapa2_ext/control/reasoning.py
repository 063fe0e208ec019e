"""Telling a reply's reasoning from its answer, by the markers that reasoning models write."""

import re

_NAME = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_OPENING = rf"<{_NAME}>|\[THINK\]|<\|START_THINKING\|>|<\|channel>|<\|channel\|>analysis"
_CLOSING = re.compile(
    rf"(?:</{_NAME}>|\[/THINK\]|<channel\|>|<\|channel\|>final[^<]*(?:<\|constrain\|>[^<]*)?"
    r"<\|message\|>|<\|END_THINKING\|>(?:\s*<\|START_RESPONSE\|>)?)\s*"
)

_TAGS = ("think", "thinking", "thought", "reasoning", "seed:think")
# The usual spellings of those patterns.
MARKERS = (
    *(f"<{slash}{tag}>" for tag in _TAGS for slash in ("", "/")),
    *("[THINK]", "[/THINK]", "<|channel|>analysis", "<|channel|>final", "<|start|>assistant"),
)
_CLOSERS = {"[THINK]": "[/THINK]", "<|START_THINKING|>": "<|END_THINKING|>"}
_CLOSERS |= {"<|channel>": "<channel|>"}


def closing_for(prompt: str) -> str:
    """The marker that ends the reasoning which this prompt has opened, if it has."""
    opened = re.search(rf"({_OPENING})\s*\Z", prompt)
    return _CLOSERS.get(opened[1], opened[1].replace("<", "</", 1)) if opened else ""


def reasoning_in(reply: str, prompt: str = "") -> str:
    """The reply's start, up to its answer. A template may open the reasoning in the `prompt`, so
    its end is enough. One that was cut off is the whole reply."""
    if closing := _CLOSING.search(reply):
        opening = re.search(_OPENING, reply[: closing.start()])
        is_quoted = opening and reply[: opening.start()].strip()
        return "" if is_quoted else reply[: closing.end()]
    is_open = re.match(rf"\s*(?:{_OPENING})", reply) or closing_for(prompt)
    return reply if is_open else ""
