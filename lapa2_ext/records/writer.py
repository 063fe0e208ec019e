"""The one writer of results. A job resumes from its output alone."""

import contextlib
import csv
import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from lapa2_ext.records.results import Line, layout_for

DIGEST = "job_digest"  # the field that stands for all that a line does not show of its job
FINISH_REASON = "finish_reason"
_OUTCOME = ("text", FINISH_REASON, "failed", "tries")


def takes_field(path: Path, name: str) -> bool:
    """Whether further results may have this field of ours: the stored ones have it too, if there
    are any. An input's field of the same name would stand after the version."""
    if not path.is_file():
        return True
    with path.open("rb") as file:
        names = layout_for(path, ()).names(file.readline())
    return "format_version" not in names or name in names[: names.index("format_version")]


class Writer(contextlib.AbstractContextManager["Writer"]):
    """To `path`, or to standard output. Nothing in the file is lost before the first `write`."""

    def __init__(self, path: Path | None, columns: Sequence[str]) -> None:
        self._path, self._layout = path, layout_for(path, columns)
        is_pipe = path is not None and path.exists() and not path.is_file()
        mode = "ab" if is_pipe else "a+b"
        self._file: Any = sys.stdout.buffer if path is None else path.open(mode, buffering=0)
        self._is_file = path is not None and path.is_file()
        self._kept: int | None = 0  # bytes; None once the rest has been cut off
        with contextlib.suppress(OSError):  # some network file systems have no locks
            if self._is_file and not filelock.lock_descriptor(self._file.fileno(), blocking=False):
                self._file.close()
                raise RuntimeError(f"another job is writing to {path}")

    def __exit__(self, *_: object) -> None:
        if self._path is not None:
            self._file.close()

    def stored(self) -> Iterator[Line]:
        return (line for line, _ in self._stored())

    def resume(
        self, expected: Iterable[Sequence[Line]], comparable: Callable[[Line], Line] = dict
    ) -> int:
        """Keeps the rows that are whole, and counts them. `expected` has each row's lines, which
        must be the stored ones in all but their text and what `comparable` takes out."""
        stored, done = self._stored(), 0
        for row in expected:
            if not done:
                self._require_opening(self._layout.opening(row[0]))
            for line in row:
                if (found := next(stored, None)) is None:
                    return done
                line = self._layout.decode(self._layout.encode(line))
                self._require_same(comparable(found[0]), comparable(line), done + 1)
            assert found is not None
            self._kept, done = found[1], done + 1
        if next(stored, None) is not None:
            raise self._refusal("it holds more results than this job has")
        return done

    def write(self, lines: Iterable[Line]) -> None:
        """When this returns, they are on the disk."""
        data = b"".join(map(self._layout.encode, lines))
        try:
            if self._kept is not None:
                if self._is_file:
                    self._file.truncate(self._kept)
                data, self._kept = (b"" if self._kept else self._layout.header) + data, None
            while data:
                data = data[self._file.write(data) :]
            self._file.flush()
            if self._is_file:
                os.fsync(self._file.fileno())
        except OSError as error:
            if self._path is None:
                raise
            hint = "; when that is mended, --resume goes on" * self._is_file
            raise RuntimeError(f"cannot write to {self._path}: {error.strerror}{hint}") from error

    def _stored(self) -> Iterator[tuple[Line, int]]:
        """Each whole result, with the offset of its end."""
        if self._path is None or not self._is_file:
            return
        self._require_opening(self._layout.header)
        with self._reading() as file:
            end = file.seek(len(self._layout.header))
            for number, data in enumerate(self._layout.split(file), start=1):
                try:
                    line = self._layout.decode(data)
                except (ValueError, csv.Error):
                    raise self._refusal(f"its result {number} is damaged") from None
                yield line, (end := end + len(data))

    def _require_opening(self, opening: bytes) -> None:
        if self._path is not None and self._is_file:
            with self._reading() as file:
                if not opening.startswith(file.read(len(opening))):
                    raise self._refusal("it does not begin like the results of this input")

    def _reading(self) -> BinaryIO:
        """From the start, through the locked descriptor: on Windows, the lock bars all others."""
        file = os.fdopen(self._file.fileno(), "rb", closefd=False)
        file.seek(0)
        return file

    def _require_same(self, stored: Line, line: Line, row: int) -> None:
        for name in [name for name in (*line, *stored) if name not in (*_OUTCOME, DIGEST)]:
            if repr(old := stored.get(name)) != repr(new := line.get(name)):  # NaN is not itself
                raise self._refusal(
                    f"its row {row} has the {name} {reprlib.repr(old)}, "
                    f"where this job has {reprlib.repr(new)}"
                )
        if stored.get(DIGEST) != line[DIGEST]:
            raise self._refusal("the input, --samples, the model or the soft prefixes changed")

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"cannot resume {self._path}: {cause}")
