"""Records from CSV and TSV, as spreadsheets and people write them. Every value stays a text."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from lapa2_ext.records.columns import Columns
from lapa2_ext.records.source import MAX_RECORD, Source

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # for one column, where a comma is part of the text
_TITLE_LINES = 50  # at most


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter


def find_header(source: Source, columns: Columns) -> Header | None:
    """The first line that names the required columns, unless it is a title such as "Prompt"."""
    found = [x for x in _candidates(source) if not columns.missing(x.names)]
    wider = (x for x in found if sum(map(bool, x.names)) > 1)
    if found and sum(map(bool, found[0].names)) == 1:
        return next((x for x in wider if x.line <= found[0].line + 3), found[0])
    return next(wider, None)


def _candidates(source: Source) -> Iterator[Header]:
    for number, line in enumerate(itertools.islice(source.lines(), _TITLE_LINES), start=1):
        readings = [(_names(line, delimiter), delimiter) for delimiter in _DELIMITERS]
        for names, delimiter in sorted(readings, key=lambda reading: -len(reading[0])):
            if len(names) > 1:
                spaced = line.count(f"{delimiter} ") == line.count(delimiter) and delimiter != "\t"
                yield Header(number, names, delimiter, spaced)
        if all(len(names) == 1 for names, _ in readings):
            yield Header(number, readings[0][0], _NO_DELIMITER, False)


def _names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def read(source: Source, columns: Columns) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record's first line and its fields."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD + 1))
    header = find_header(source, columns) or _likeliest_header(source)
    if header is None:
        return
    try:
        names = columns.renamed([x or f"column_{i}" for i, x in enumerate(header.names, start=1)])
    except ValueError as error:
        raise source.error(header.line, str(error)) from None
    present = [name for name in columns.required if name in names] or [str(columns.stand_in)]
    needed = 1 + max(map(names.index, present))
    # Programs write TSV with no quoting, and spreadsheets with it.
    quoted = header.delimiter != "\t" or _is_well_quoted(source, header)
    for line, cells in _rows(source, header, quoted):
        stripped = [cell.strip() for cell in cells]
        if not any(stripped) or (len(names) > 1 and stripped == header.names):
            continue
        if len(cells) < needed or any(stripped[len(names) :]):
            raise source.error(
                line,
                f"{len(cells)} cells under a header of {len(names)}; "
                f"a text that holds {header.delimiter!r} or a line break needs double quotes",
            )
        named = zip(names, header.names, itertools.chain(cells, itertools.repeat("")), strict=False)
        yield line, {name: cell for name, given, cell in named if given or cell.strip()}


def _likeliest_header(source: Source) -> Header | None:
    """For the message that lists the columns."""
    return max(
        _candidates(source), key=lambda x: (min(sum(map(bool, x.names)), 2), -x.line), default=None
    )


def _is_well_quoted(source: Source, header: Header) -> bool:
    try:
        for _ in _rows(source, header, quoted=True):
            pass
    except ValueError:
        return False
    return True


def _rows(source: Source, header: Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    first, size = header.line + 1, 0

    def measured(lines: Iterable[str]) -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > MAX_RECORD:
                raise source.too_large(first)
            yield line

    rows = csv.reader(
        measured(itertools.islice(source.lines(), header.line, None)),
        delimiter=header.delimiter,
        skipinitialspace=header.spaced,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    try:
        for cells in rows:
            yield first, cells
            first, size = header.line + rows.line_num + 1, 0
    except csv.Error:
        raise source.error(
            first, 'a quoted cell does not end properly; within one, write each " twice'
        ) from None
