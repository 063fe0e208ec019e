"""A file or standard input as text, which can be read several times in constant memory."""

import contextlib
import json
import os
import re
import sys
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

STANDARD_INPUT = Path("-")
MAX_RECORD = 16_000_000  # characters: five times War and Peace

_PIECE = 1 << 16
_MAX_LINE_BYTES = 16 * MAX_RECORD  # one line of JSON may hold many records
_PACKED = {
    b"PK\x03\x04": "a workbook or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook or a Word document; save it as CSV or text",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"BZh91AY": "compressed with bzip2; unpack it",
    b"\xfd7zXZ": "compressed with xz; unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard; unpack it",
    b"7z\xbc\xaf": "a 7-Zip archive; unpack it",
    b"PAR1": "a Parquet table; export it as JSON Lines or CSV",
    b"ARROW1\0": "an Arrow table; export it as JSON Lines or CSV",
    b"SQLite format 3": "an SQLite database; export it as JSON Lines or CSV",
    b"%PDF-": "a PDF document; save it as text",
    b"{\\rtf": "an RTF document; save it as plain text",
}
_NO_TEXT = re.compile("[\0\ud800-\udfff]")  # a zero byte, or one that could not be decoded


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    place: str  # "prompts.jsonl, line 3", for messages


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not place:
            raise
        raise ValueError(f"{place}: {error}") from error


def too_large() -> str:
    return f"the record is longer than the limit of {MAX_RECORD:,} characters"


class Source:
    """It reads a private copy, so that a long job is safe from changes to the file."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        piped = path == STANDARD_INPUT
        self.name = "standard input" if piped else str(path)
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._copy.close)
        with os.fdopen(sys.stdin.fileno(), "rb", closefd=False) if piped else path.open("rb") as f:
            line_bytes = 0
            while line_bytes <= _MAX_LINE_BYTES and (chunk := f.read(_PIECE)):
                self._keep(chunk)
                line_bytes = 0 if b"\n" in chunk or b"\r" in chunk else line_bytes + len(chunk)
        self._copy.seek(0)
        head = self._copy.read(16)
        for signature, kind in _PACKED.items():
            if head.startswith(signature):
                raise ValueError(f"{self.name} is {kind}")
        self._encoding = _checked(encoding) if encoding else json.detect_encoding(head)
        if line_bytes > _MAX_LINE_BYTES:
            raise self.too_large(sum(piece.endswith("\n") for piece in self.pieces()) + 1)

    def _keep(self, chunk: bytes) -> None:
        try:
            self._copy.write(chunk)
            self._copy.flush()
        except OSError as error:
            with contextlib.suppress(OSError):
                self._copy.close()
            raise RuntimeError(
                f"cannot copy {self.name} to the temporary folder {tempfile.gettempdir()}: "
                f"{error.strerror}; TMPDIR chooses another"
            ) from error

    def error(self, line: int, cause: str) -> ValueError:
        return ValueError(f"{self.place(line)}: {cause}")

    def too_large(self, line: int) -> ValueError:
        return self.error(line, too_large())

    def place(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def lines(self, limited: bool = True) -> Iterator[str]:
        pieces, size, number = [], 0, 1
        for piece in self.pieces():
            pieces.append(piece)
            if (size := size + len(piece)) > MAX_RECORD and limited:
                raise self.too_large(number)
            if piece.endswith("\n"):
                yield "".join(pieces)
                pieces, size, number = [], 0, number + 1
        if pieces:
            yield "".join(pieces)

    def pieces(self) -> Iterator[str]:
        """The lines, long ones in parts. Every line end is \\n. A new reading ends the last."""
        descriptor, line, starts_line = self._copy.fileno(), 1, True
        os.lseek(descriptor, 0, os.SEEK_SET)
        invalid = f"not {self._encoding.upper()} text; name its --encoding, such as cp1252"
        with os.fdopen(
            descriptor, encoding=self._encoding, errors="surrogateescape", closefd=False
        ) as file:
            try:
                while piece := file.readline(_PIECE):
                    if _NO_TEXT.search(piece):
                        raise self.error(line, invalid)
                    yield piece.removeprefix("\ufeff") if starts_line else piece
                    starts_line = piece.endswith("\n")
                    line += starts_line
            except UnicodeError:
                raise self.error(line, invalid) from None


def _checked(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except LookupError:
        raise ValueError(f"there is no encoding {encoding!r}; try utf-8 or cp1250") from None
    return encoding
