"""Records from JSON Lines, from a JSON list, or from the one list in a JSON object."""

import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from lapa2_ext.records.columns import Columns
from lapa2_ext.records.source import MAX_RECORD, Record, Source, blaming, too_large

_VISIBLE = re.compile(r"\S")


def read(source: Source, columns: Columns) -> Iterator[Record]:
    renamed = functools.lru_cache(columns.renamed)
    wanted, *others = columns.required.values()
    for line, value in _values(source):
        items = _list_in(value, columns)
        for number, item in enumerate([value] if items is None else items, start=1):
            place = source.place(line) if items is None else f"{source.name}, item {number}"
            if isinstance(item, str) and items and not others:
                item = {wanted: item}
            with blaming(place):
                if not isinstance(item, dict):
                    raise ValueError(f"expected an object with a {wanted!r} field")
                if sum(len(str(x)) for x in item.values()) > MAX_RECORD:
                    raise ValueError(too_large())
                fields = dict(zip(renamed(tuple(item)), item.values(), strict=True))
            yield Record(fields, place)


def object_in(line: str) -> dict[str, Any] | None:
    try:
        return json.loads(line) if line.lstrip().startswith("{") else None
    except (ValueError, RecursionError):
        return None


def _values(source: Source) -> Iterator[tuple[int, Any]]:
    """JSON Lines is read a line at a time. The text of any other JSON is held as a whole."""
    lines = source.lines(limited=False)
    for number, line in enumerate(lines, start=1):
        if (value := object_in(line)) is not None:
            yield number, value
        elif line.strip():
            yield from _one_after_another(source, "".join(itertools.chain([line], lines)), number)


def _one_after_another(source: Source, text: str, line: int) -> Iterator[tuple[int, Any]]:
    """Usually there is one value, but jq writes several."""
    start = stop = 0
    while found := _VISIBLE.search(text, stop):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, stop = json.JSONDecoder().raw_decode(text, start)
        except json.JSONDecodeError as error:
            noticed = line + text.count("\n", start, error.pos)
            where = f", noticed in line {noticed}" * (noticed != line)
            cause = error.msg.removesuffix(" at") + where
            raise source.error(line, f"not valid JSON ({cause})") from None
        except RecursionError:
            raise source.error(line, "not valid JSON (it is nested too deeply)") from None
        yield line, value


def _list_in(value: Any, columns: Columns) -> list[Any] | None:
    """The value if it is a list, or else the one list of records that it holds."""
    if not isinstance(value, dict) or not columns.missing([*value]):
        return value if isinstance(value, list) else None
    lists = [x for x in value.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
    return lists[0] if len(lists) == 1 and not columns.missing([*lists[0][0]]) else None
