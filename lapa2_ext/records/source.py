"""A file or standard input as text, which can be read several times in constant memory."""

import json
import os
import re
import sys
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

STANDARD_INPUT = Path("-")
MAX_RECORD = 16_000_000  # characters: five times War and Peace

_PIECE = 1 << 16
_MAX_LINE_BYTES = 16 * MAX_RECORD  # one line of JSON may hold many records
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")
_UNDECODED = re.compile("[\ud800-\udfff]")
_DECODED = re.compile("[^\0-\x7f\ud800-\udfff]")
_NOT_WESTERN = re.compile("[\udc80-\udcff]{5}|[\udc81\udc8d\udc8f\udc90\udc9d]")


class Source:
    """It reads a private copy, so that a long job is safe from changes to the file."""

    def __init__(self, path: Path) -> None:
        piped = path == STANDARD_INPUT
        self.name = "standard input" if piped else str(path)
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._copy.close)
        with os.fdopen(sys.stdin.fileno(), "rb", closefd=False) if piped else path.open("rb") as f:
            line_bytes = 0
            while line_bytes <= _MAX_LINE_BYTES and (chunk := f.read(_PIECE)):
                self._copy.write(chunk)
                line_bytes = 0 if b"\n" in chunk or b"\r" in chunk else line_bytes + len(chunk)
        if line_bytes > _MAX_LINE_BYTES:
            raise self.too_large(sum(piece.endswith("\n") for piece in self.pieces()) + 1)

    def error(self, line: int, cause: str) -> ValueError:
        return ValueError(f"{self.place(line)}: {cause}")

    def too_large(self, line: int) -> ValueError:
        return self.error(line, f"the record is longer than the limit of {MAX_RECORD:,} characters")

    def place(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def lines(self) -> Iterator[str]:
        line, number = "", 1
        for piece in self.pieces():
            line += piece
            if len(line) > MAX_RECORD:
                raise self.too_large(number)
            if line.endswith("\n"):
                yield line
                line, number = "", number + 1
        if line:
            yield line

    def pieces(self) -> Iterator[str]:
        """The lines, long ones in parts. Every line end is \\n. A new reading ends the last."""
        self._copy.flush()
        descriptor = self._copy.fileno()
        os.lseek(descriptor, 0, os.SEEK_SET)
        if (head := os.pread(descriptor, 4, 0)).startswith(_NOT_TEXT):
            raise ValueError(f"{self.name} is a workbook or an archive; save it as CSV")
        encoding = json.detect_encoding(head)
        name = encoding.upper().removesuffix("-SIG")
        errors = "surrogateescape" if name == "UTF-8" else "surrogatepass"
        # Without a byte-order mark, the first letter beyond ASCII tells UTF-8 from Windows-1252.
        western, line, starts_line = None if encoding == "utf-8" else False, 1, True
        with os.fdopen(descriptor, encoding=encoding, errors=errors, closefd=False) as file:
            try:
                while piece := file.readline(_PIECE):
                    if "\0" in piece:
                        raise self.error(line, "a zero byte, so this is not a text file")
                    if not piece.isascii():
                        western = not _DECODED.search(piece) if western is None else western
                        piece = self._decoded(piece, western, line, name)
                    yield piece.removeprefix("\ufeff") if starts_line else piece
                    starts_line = piece.endswith("\n")
                    line += starts_line
            except UnicodeDecodeError:
                raise self.error(line, f"not valid {name} from here on") from None

    def _decoded(self, piece: str, western: bool, line: int, encoding: str) -> str:
        if not western and _UNDECODED.search(piece):
            raise self.error(line, f"not valid {encoding}; save the file as UTF-8")
        if western and (_DECODED.search(piece) or _NOT_WESTERN.search(piece)):
            raise self.error(line, "the file is neither UTF-8 nor Windows-1252; save it as UTF-8")
        return piece.encode(errors="surrogateescape").decode("cp1252") if western else piece
