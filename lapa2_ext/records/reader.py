"""The one reader of users' files. docs/cli.md says what it takes."""

import io
import re
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Any

from lapa2_ext.records import json_records, tables
from lapa2_ext.records.columns import Columns
from lapa2_ext.records.source import MAX_RECORD, Record, Source


class Format(StrEnum):
    json = "json"
    csv = "csv"
    text = "text"


_SUFFIXES = {".json": Format.json, ".jsonl": Format.json, ".csv": Format.csv, ".tsv": Format.csv}
_LIKE_JSON = re.compile(r'\{\s*("|$)|\[\s*([{"]|$)')
_LIKE_A_HEADER = re.compile(r'"?\w[\w ]*"?([,;\t]"?\w[\w ]*"?)+')


class Records:
    """A file's records, all checked at once. Each iteration reads them again, one at a time.

    Plain text is a record a line, or with `whole`, one record.
    """

    def __init__(
        self,
        file: Path | Source,
        columns: Columns,
        form: Format | None = None,
        whole: bool = False,
        encoding: str | None = None,
    ) -> None:
        self._source = file if isinstance(file, Source) else Source(file, encoding)
        self._columns, self._whole = columns, whole
        self.format = form or self._guess_format(Path(self._source.name).suffix.lower())
        self._count = sum(1 for _ in self)
        if not self._count:
            raise ValueError(f"{self._source.name} holds no records")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Record]:
        read_text = _read_document if self._whole else _read_lines
        read = {"json": json_records.read, "csv": tables.read, "text": read_text}[self.format]
        return read(self._source, self._columns)

    def _guess_format(self, suffix: str) -> Format:
        pieces = enumerate(map(str.strip, self._source.pieces()), start=1)
        line, first = next(((n, piece) for n, piece in pieces if piece), (1, ""))
        if json_records.object_in(first) is not None:  # whatever the file's name
            return Format.json
        if suffix in _SUFFIXES:
            return _SUFFIXES[suffix]
        if _LIKE_JSON.match(first):
            return Format.json
        header, required = tables.find_header(self._source, self._columns), self._columns.required
        if len(required) > 1 or any(ours != theirs for ours, theirs in required.items()):
            return Format.csv
        if self._whole and suffix and not (header and header.line == line and header.names[1:]):
            return Format.text  # a document may have a line that says "Article"
        is_first = header and header.line == line and not header.spaced  # as prose would be
        if header and is_first and (not header.names[1:] or tables.fits(self._source, header)):
            return Format.csv
        if header and len(header.names) > 1:
            raise self._source.error(
                header.line, "this may be a table's header; give --format csv or --format text"
            )
        return Format.csv if suffix != ".txt" and _LIKE_A_HEADER.fullmatch(first) else Format.text


def _read_lines(source: Source, columns: Columns) -> Iterator[Record]:
    name = _only_column(columns)
    for number, line in enumerate(source.lines(), start=1):
        if line.strip():
            yield Record({name: line.rstrip()}, source.place(number))


def _read_document(source: Source, columns: Columns) -> Iterator[Record]:
    name, text = _only_column(columns), io.StringIO()
    for piece in source.pieces():
        text.write(piece)
        if text.tell() > MAX_RECORD:
            raise source.too_large(1)
    if document := text.getvalue().strip():
        yield Record({name: document}, source.place(1))


def _only_column(columns: Columns) -> str:
    name, *others = columns.required
    if others:
        raise ValueError(f"plain text has no {others[0]!r} column; give CSV or JSON")
    return name


def messages_in(
    file: Path | Source, form: Format | None = None, encoding: str | None = None
) -> list[dict[str, Any]]:
    """From a file whose rows are one chat's messages. A role may be typed in any case."""
    rows = Records(file, Columns({"role": "role"}, ["content"]), form, False, encoding)
    return [row.fields | {"role": str(row.fields["role"]).strip().lower()} for row in rows]
