"""Cutting a prompt into the parts that an explanation measures."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lapa2_ext.checks.segments import sentence_ranges
from lapa2_ext.control.messages import SYSTEM_ROLES
from lapa2_ext.control.spans import Span
from lapa2_ext.prompts.locator import Locator
from lapa2_ext.prompts.requests import Layout, Request

MOST_PARTS = 256  # each takes a pass of its own
# The roles that are none of the chat's own messages'.
SPAN, PREFIX, PROMPT, EXAMPLE = "span", "prefix", "prompt", "example"
RULE_ROLES = (SPAN, PREFIX, *SYSTEM_ROLES)


class Place(NamedTuple):
    text: str
    role: str
    positions: range

    @property
    def is_boostable(self) -> bool:
        return self.role in RULE_ROLES


def places_in(layout: Layout, spans: Sequence[Span] | None, request: Request) -> list[Place]:
    """In the order of the text, and in the request's positions."""
    locator, named = layout.locator, []
    for span in spans or ():
        with contextlib.suppress(ValueError):  # it lies in another branch of the method
            named.append(_place(locator, SPAN, locator.locate(span)))
    others = _of_chat(locator, named) if layout.is_chat else _of_text(layout, named)
    added = request.length - locator.length  # a soft prefix's slots, or virtual tokens
    places = [
        x._replace(positions=range(x.positions.start + added, x.positions.stop + added))
        for x in (*named, *others)
    ]
    if added:
        first = request.soft[0] if request.soft else 0
        places.append(Place("(the soft prefix)", PREFIX, range(first, first + added)))
    if not places:
        raise ValueError("the prompt has no words, so there is nothing to explain")
    if len(places) > MOST_PARTS:
        raise ValueError(
            f"the prompt has {len(places)} sentences and messages, and the limit is {MOST_PARTS}; "
            "name the texts that matter in spans, or shorten the chat"
        )
    return sorted(places, key=lambda x: (x.positions.start, -len(x.positions)))


def _of_chat(locator: Locator, named: Sequence[Place]) -> Iterator[Place]:
    examples = (x._replace(role=EXAMPLE) for x in locator.examples)
    for role, characters in (*locator.messages, *examples):
        if not locator.text[characters.start : characters.stop].strip():
            continue
        if role in SYSTEM_ROLES and not named:
            yield from _sentences(locator, role, characters)
        elif not _is_named(whole := _place(locator, role, locator.tokens_of(characters)), named):
            yield whole


def _of_text(layout: Layout, named: Sequence[Place]) -> Iterator[Place]:
    locator = layout.locator
    if not named:
        for positions in layout.implied:
            yield from _sentences(locator, PREFIX, locator.characters_of(positions))
    wholes = [(PREFIX, x) for x in layout.implied if named] + [(PROMPT, layout.anchor)]
    for role, positions in wholes:
        if positions and not _is_named(whole := _place(locator, role, positions), named):
            yield whole


def _is_named(whole: Place, named: Sequence[Place]) -> bool:
    """Named spans take the place of a system message that holds one, or of any equal text."""
    inside = [x for x in named if x.positions.start in whole.positions]
    return any(whole.is_boostable or x.text.strip() == whole.text.strip() for x in inside)


def _sentences(locator: Locator, role: str, characters: range) -> Iterator[Place]:
    """A token that two sentences share counts for the first. One that is left with no token of its
    own joins that first."""
    text = locator.text[characters.start : characters.stop]
    found: list[tuple[int, int, range]] = []
    for own in sentence_ranges(text):
        start = _with_indentation(text, own.start)
        tokens = locator.tokens_of(characters[start : own.stop])
        taken = found[-1][2].stop if found else 0
        positions = range(max(tokens.start, taken), tokens.stop)
        if found and not positions:
            start, _, positions = found.pop()
        found.append((start, own.stop, positions))
    return (Place(text[start:stop], role, positions) for start, stop, positions in found)


def _place(locator: Locator, role: str, positions: range) -> Place:
    characters = locator.characters_of(positions)
    own = locator.text[characters.start : characters.stop]
    start = _with_indentation(locator.text, characters.stop - len(own.lstrip()))
    return Place(locator.text[start : characters.stop].rstrip(), role, positions)


def _with_indentation(text: str, start: int) -> int:
    """Where the line begins, if only white space lies between."""
    line = text.rfind("\n", 0, start) + 1
    return start if text[line:start].strip() else line
