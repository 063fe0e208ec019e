"""Records from CSV and TSV, as spreadsheets and people write them. Every value stays a text."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lapa2_ext.records.columns import Columns
from lapa2_ext.records.source import MAX_RECORD, Record, Source, blaming

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # for one column, where a comma is part of the text
_TITLE_LINES = 50  # at most
_FENCE = "```"  # around a table that was copied from Markdown
_PREAMBLE = re.compile(rf"sep=|#|{_FENCE}|\w[\w ]{{0,30}}:[ ,;\t]")  # surely no record
_QUOTING = "a text that holds {!r} or a line break needs double quotes"
_CUT = "so the row seems to be cut off; complete it or remove it"


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter


class _Row(NamedTuple):
    line: int
    cells: list[str]
    last_line: str  # as written


def find_header(source: Source, columns: Columns) -> Header | None:
    """The first line that names the required columns, unless it is a title such as "Prompt"."""
    return next(iter(_headers(source, columns)), None)


def _headers(source: Source, columns: Columns) -> list[Header]:
    """The likeliest one, and then any rival."""
    found = [x for x in _candidates(source) if not columns.missing(x.names)]
    wider = [x for x in found if sum(map(bool, x.names)) > 1][:1]
    if not found or sum(map(bool, found[0].names)) > 1:
        return wider
    if not wider or wider[0].line > found[0].line + 3:
        return found[:1]
    is_prose = wider[0].spaced and not fits(source, wider[0])
    return [found[0], *wider] if is_prose else [*wider, found[0]]


def fits(source: Source, header: Header) -> bool:
    """Whether the first rows under it have a cell for each of its names."""
    try:
        rows = itertools.islice(_rows(source, header, quoted=True), _TITLE_LINES)
        return {len(row.cells) for row in rows if row.cells} == {len(header.names)}
    except ValueError:
        return header.delimiter == "\t"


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


def read(source: Source, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD + 1))
    headers = _headers(source, columns)
    if (header := headers[0] if headers else _likeliest_header(source)) is None:
        return
    with blaming(source.place(header.line)):
        names = columns.renamed([x or f"column_{i}" for i, x in enumerate(header.names, start=1)])
    _require_clear_header(source, header, headers[1:])
    present = [name for name in columns.required if name in names] or [str(columns.stand_in)]
    needed, is_ours = 1 + max(map(names.index, present)), "format_version" in names
    # Programs write TSV with no quoting, and spreadsheets with it.
    quoted = header.delimiter != "\t" or is_ours or _is_quoted(source, header)
    spills = _Spills(source, header, needed)
    for row in _rows(source, header, quoted):
        line, cells, stripped = row.line, row.cells, [cell.strip() for cell in row.cells]
        is_blank = not any(stripped) or (header.line > 1 and stripped == [_FENCE])
        if is_blank or (len(names) > 1 and stripped == header.names):
            continue
        count = f"{len(cells)} cells under a header of {len(names)}"
        if len(cells) < len(names) and (is_ours or not row.last_line.endswith("\n")):
            raise source.error(line, f"{count}, {_CUT}")
        if len(cells) < needed or any(stripped[len(names) :]):
            raise source.error(line, f"{count}; {_QUOTING.format(header.delimiter)}")
        if not is_ours:
            spills.check(row)
        named = zip(names, header.names, itertools.chain(cells, itertools.repeat("")), strict=False)
        fields = {name: cell for name, given, cell in named if given or cell.strip()}
        yield Record(fields, source.place(line))


class _Spills:
    """Watches for a text without quotes whose comma has moved its end into the next column."""

    def __init__(self, source: Source, header: Header, after_text: int) -> None:
        self._source, self._header, self._after = source, header, after_text
        self._fewest, self._suspect = len(header.names), _Row(0, [], "")

    def check(self, row: _Row) -> None:
        delimiter, (text, *rest) = self._header.delimiter, row.cells[self._after - 1 :]
        if delimiter in ",;" and text + delimiter in row.last_line and any(map(str.strip, rest)):
            if rest[0].startswith(" ") or not self._header.names[self._after]:
                raise self._error(row)
            if self._header.spaced or re.fullmatch(r"\d\d", text[-1:] + rest[0][:1]):
                self._suspect = max(self._suspect, row, key=lambda x: len(x.cells))
        self._fewest = min(self._fewest, len(row.cells))
        if len(self._suspect.cells) > self._fewest:
            raise self._error(self._suspect)

    def _error(self, row: _Row) -> ValueError:
        name, advice = self._header.names[self._after - 1], _QUOTING.format(self._header.delimiter)
        return self._source.error(row.line, f"the {name} may go on in the next cell; {advice}")


def _require_clear_header(source: Source, header: Header, rivals: list[Header]) -> None:
    """The lines above it are left out, so they must be a title and no records."""
    lines = [*itertools.islice(source.lines(), header.line + 1), ""]
    above, below = lines[: header.line - 1], lines[header.line]
    if not any(line.strip() and not _PREAMBLE.match(line) for line in above) and not rivals:
        return
    cells = _names(above[-1], header.delimiter) if above else []
    if rivals and (header.spaced or rivals[0].spaced or not fits(source, header)):
        raise source.error(
            max(header.line, rivals[0].line),
            f"this or line {min(header.line, rivals[0].line)} could be the header; remove the "
            "title, or put this line in double quotes if it is a text",
        )
    if len(header.names) == 1:
        is_clear = not any(cells) and bool(below.strip())
    else:
        is_record = len(cells) == len(header.names) and all(cells) and ", " not in above[-1]
        is_clear = not is_record and (not header.spaced or fits(source, header))
    if not is_clear:
        raise source.error(
            header.line,
            "this could be the header, or a record like the lines above it; remove those if they "
            "are a title, or give --format text",
        )


def _likeliest_header(source: Source) -> Header | None:
    """For the message that lists the columns."""
    return max(
        _candidates(source), key=lambda x: (min(sum(map(bool, x.names)), 2), -x.line), default=None
    )


def _is_quoted(source: Source, header: Header) -> bool:
    """Raises if a TSV file makes sense both with and without quoting, or was cut within quotes."""
    try:
        for row in _rows(source, header, quoted=True):
            lines = "\t".join(row.cells).split("\n")
            if lines[1:] and {x.count("\t") + 1 for x in lines} == {len(header.names)}:
                break
        else:
            return True
    except _Unclosed as error:
        if error.is_cut:
            raise
        return False
    raise source.error(row.line, "a quoted cell seems to hold further rows; save the table as CSV")


class _Unclosed(ValueError):
    is_cut = False  # the file ends within the cell, and within a line


def _rows(source: Source, header: Header, quoted: bool) -> Iterator[_Row]:
    first, size, line = header.line + 1, 0, ""

    def measured(lines: Iterable[str]) -> Iterator[str]:
        nonlocal size, line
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
            yield _Row(first, cells, line)
            first, size = header.line + rows.line_num + 1, 0
    except csv.Error as cause:
        is_cut = "end of data" in str(cause) and not line.endswith("\n")
        advice = _CUT if is_cut else 'and within one, each " must be written twice'
        error = _Unclosed(f"{source.place(first)}: a quoted cell does not end properly, {advice}")
        error.is_cut = is_cut
        raise error from None
