"""Records from JSON Lines, from a JSON list, or from the one list in a JSON object."""

import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from lapa2_ext.records.columns import Columns
from lapa2_ext.records.source import MAX_RECORD, Source

_VALUE, _ITEM = re.compile(r"\S"), re.compile(r"[^\s,]")  # where the next one starts
_DECODER = json.JSONDecoder()


def read(source: Source, columns: Columns) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record's first line and its fields."""
    renamed = functools.lru_cache(columns.renamed)
    for line, value in _values(source, columns):
        for record in _unwrapped(value, columns):
            if not isinstance(record, dict):
                wanted = next(iter(columns.required.values()))
                raise source.error(line, f"expected an object with a {wanted!r} field")
            try:
                names = renamed(tuple(record))
            except ValueError as error:
                raise source.error(line, str(error)) from None
            yield line, dict(zip(names, record.values(), strict=True))


def object_in(line: str) -> dict[str, Any] | None:
    try:
        return json.loads(line) if line.lstrip().startswith("{") else None
    except (ValueError, RecursionError):
        return None


def _values(source: Source, columns: Columns) -> Iterator[tuple[int, Any]]:
    """JSON Lines is read a line at a time. The text of any other JSON is held as a whole."""
    lines = source.lines(limited=False)
    for number, line in enumerate(lines, start=1):
        if len(line) <= MAX_RECORD and (value := object_in(line)) is not None:
            yield number, value
        elif line.strip():
            yield from _document(source, "".join(itertools.chain([line], lines)), number, columns)


def _document(source: Source, text: str, line: int, columns: Columns) -> Iterator[tuple[int, Any]]:
    """The items of a list, or else values that follow each other."""
    (first, *others), text = columns.required.values(), text.strip()
    is_list = text.startswith("[")
    at, stop = int(is_list), len(text) - (is_list and text.endswith("]"))
    while found := (_ITEM if is_list else _VALUE).search(text, at, stop):
        line += text.count("\n", at, found.start())
        try:
            value, at = _DECODER.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            noticed = line + text.count("\n", found.start(), error.pos)
            where = f", noticed in line {noticed}" * (noticed != line)
            cause = error.msg.removesuffix(" at") + where
            raise source.error(line, f"not valid JSON ({cause})") from None
        except RecursionError:
            raise source.error(line, "not valid JSON (it is nested too deeply)") from None
        if at - found.start() > MAX_RECORD:
            raise source.too_large(line)
        yield line, {first: value} if is_list and isinstance(value, str) and not others else value
        line += text.count("\n", found.start(), at)
    if is_list and stop == len(text):
        raise source.error(line, "not valid JSON (the list lacks its closing bracket)")


def _unwrapped(value: Any, columns: Columns) -> list[Any]:
    if not isinstance(value, dict) or not columns.missing([*value]):
        return [value]
    lists = [x for x in value.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
    return lists[0] if len(lists) == 1 and not columns.missing([*lists[0][0]]) else [value]
