"""Results as bytes, in JSON Lines or as a table. docs/cli.md describes them."""

import codecs
import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1

Line = dict[str, Any]

# Valid inside a JSON string, but line breaks to `str.splitlines` and to some editors.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
# What a spreadsheet would run, and what would be mistaken for that with its guard.
_FORMULA = re.compile(r"(?![+-][\d.,]+\Z)'*[=+\-@\t\r]")


def with_input_fields(result: Line, fields: Line) -> Line:
    """The result's line. An input field whose name is taken is kept as `input_<name>`."""
    line = {**result, "format_version": FORMAT_VERSION}
    for name, value in fields.items():
        kept_as = name
        while kept_as in line or (kept_as != name and kept_as in fields):
            kept_as = f"input_{kept_as}"
        line[kept_as] = value
    return line


def passed_values(fields: Line) -> list[str]:
    """What tells one row's own fields from another's, in any format of file."""
    return sorted(str(value) for value in fields.values() if value not in (None, ""))


def from_table(cells: Line) -> Line:
    """A row of our own table, with its texts, prefixes, messages and spans as they were."""
    line = {
        name: cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
        for name, cell in cells.items()
    }
    for name in ("prefix", "system"):
        if line.get("method") == "palette" and line.get(name, "").startswith('["'):
            line[name] = json.loads(line[name])
    for name in ("messages", "spans"):
        if line.get(name, "").startswith('[{"'):
            line[name] = json.loads(line[name])
    return line


class JsonLines:
    header = b""

    def encode(self, line: Line) -> bytes:
        text = json.dumps(line, ensure_ascii=False).translate(_LINE_BREAKS)
        return f"{text}\n".encode(errors="backslashreplace")

    def decode(self, data: bytes) -> Line:
        if not isinstance(line := json.loads(data), dict):
            raise ValueError("not an object")
        return line

    def names(self, first_line: bytes) -> list[str]:
        """Those of a file's fields; none if that line is damaged."""
        try:
            return [*self.decode(first_line)]
        except ValueError:
            return []

    def split(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """The whole results among a file's lines."""
        return (line for line in lines if line.endswith(b"\n"))

    def opening(self, line: Line) -> bytes:
        """How a file begins whose first result is this, whatever its text."""
        before = dict(itertools.takewhile(lambda field: field[0] != "text", line.items()))
        return self.encode(before | {"text": ""}).removesuffix(b'"}\n')


class Table:
    def __init__(self, columns: Sequence[str], delimiter: str) -> None:
        self._columns, self._delimiter = columns, delimiter
        # Without the mark, Excel reads another encoding.
        self.header = codecs.BOM_UTF8 + self.encode({name: name for name in columns})

    def encode(self, line: Line) -> bytes:
        text = io.StringIO()
        cells = (_cell(line.get(name)) for name in self._columns)
        csv.writer(text, delimiter=self._delimiter).writerow(cells)
        return text.getvalue().encode(errors="backslashreplace")

    def decode(self, data: bytes) -> Line:
        csv.field_size_limit(max(csv.field_size_limit(), len(data)))
        cells = next(csv.reader(io.StringIO(data.decode(), newline=""), delimiter=self._delimiter))
        return dict(zip(self._columns, cells, strict=True))

    def names(self, first_line: bytes) -> list[str]:
        return first_line.decode(errors="replace").rstrip().split(self._delimiter)

    def split(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        row, quotes = [], 0
        for line in lines:
            row.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0 and line.endswith(b"\n"):
                yield b"".join(row)
                row.clear()

    def opening(self, line: Line) -> bytes:
        return self.header


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return "'" * bool(_FORMULA.match(value)) + value.replace("\0", "\ufffd")


def layout_for(path: Path | None, columns: Sequence[str]) -> JsonLines | Table:
    delimiter = {".csv": ",", ".tsv": "\t"}.get(path.suffix.lower()) if path else None
    return Table(columns, delimiter) if delimiter else JsonLines()
