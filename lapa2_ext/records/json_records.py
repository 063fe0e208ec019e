"""Records from JSON Lines, from a JSON list, or from the one list in a JSON object."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from lapa2_ext.records.columns import Columns
from lapa2_ext.records.source import MAX_RECORD, Source

_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


def read(source: Source, columns: Columns) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record's first line and its fields."""
    renamed = functools.lru_cache(columns.renamed)
    for line, value in _values(_Scanner(source), columns):
        if not isinstance(value, dict):
            wanted = next(iter(columns.required.values()))
            raise source.error(line, f"expected an object with a {wanted!r} field")
        try:
            names = renamed(tuple(value))
        except ValueError as error:
            raise source.error(line, str(error)) from None
        yield line, dict(zip(names, value.values(), strict=True))


def _values(scanner: "_Scanner", columns: Columns) -> Iterator[tuple[int, Any]]:
    if scanner.skip("["):
        first, *others = columns.required.values()
        while not scanner.skip("]"):
            line, value = scanner.value()
            yield line, {first: value} if isinstance(value, str) and not others else value
            if not scanner.skip(",") and scanner.peek() != "]":
                raise scanner.invalid("the list needs a comma or its closing bracket")
        if scanner.peek():
            raise scanner.invalid("more follows the list")
    while scanner.peek():
        line, value = scanner.value()
        yield from ((line, record) for record in _unwrapped(value, columns))


def _unwrapped(value: Any, columns: Columns) -> list[Any]:
    if not isinstance(value, dict) or not columns.missing([*value]):
        return [value]
    lists = [x for x in value.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
    return lists[0] if len(lists) == 1 and not columns.missing([*lists[0][0]]) else [value]


class _Scanner:
    """Reads one value at a time, and holds little more than that value."""

    def __init__(self, source: Source) -> None:
        self._source, self._pieces = source, source.pieces()
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._advance(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                cut_short = "Unterminated" in error.msg or not self._text[error.pos + 12 :].strip()
                if cut_short and len(self._text) - self._at > MAX_RECORD:
                    raise self._source.too_large(self._line) from None
                line = self._line + self._text.count("\n", self._at, error.pos)
                if not (cut_short and self._read_more()):
                    where = "" if line == self._line else f", noticed in line {line}"
                    raise self.invalid(error.msg.removesuffix(" at") + where) from None
            except RecursionError:
                raise self.invalid("it is nested too deeply") from None
        if end - self._at > MAX_RECORD:
            raise self._source.too_large(self._line)
        line = self._line
        self._advance(end)
        return line, value

    def invalid(self, cause: str) -> ValueError:
        return self._source.error(self._line, f"not valid JSON ({cause})")

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """At least as much again, so that a long value is parsed only a few times."""
        parts, size = [self._text[self._at :]], 0
        while size <= len(parts[0]) and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            size += len(piece)
        self._text, self._at = "".join(parts), 0
        return size > 0
