"""Writing results as JSON Lines. docs/cli.md describes the format."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1

# Valid inside a JSON string, but line breaks to `str.splitlines` and to some editors.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def require_writable(path: Path, overwrite: bool) -> None:
    """Fail now, rather than after a model has loaded."""
    if path.is_dir():
        raise ValueError(f"the output {path} is a folder")
    if not path.parent.is_dir():
        raise ValueError(f"the output's folder {path.parent} does not exist")
    if not overwrite and path.is_file() and path.stat().st_size:
        raise ValueError(f"{path} already exists; pass --overwrite to replace it")


def with_input_fields(result: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """The result's line. An input field whose name is taken is kept as `input_<name>`."""
    line = {**result, "format_version": FORMAT_VERSION}
    for name, value in fields.items():
        kept_as = name
        while kept_as in line or (kept_as != name and kept_as in fields):
            kept_as = f"input_{kept_as}"
        line[kept_as] = value
    return line


@contextlib.contextmanager
def open_results(path: Path | None) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A function that writes and flushes one line, to `path` or to standard output.

    The file is opened at the first line, so a run that fails before it destroys nothing.
    """
    with contextlib.ExitStack() as stack:
        stream = sys.stdout.buffer if path is None else None

        def write(line: dict[str, Any]) -> None:
            nonlocal stream
            if stream is None:
                assert path is not None
                stream = stack.enter_context(path.open("wb"))
            text = json.dumps(line, ensure_ascii=False).translate(_LINE_BREAKS)
            stream.write(f"{text}\n".encode(errors="backslashreplace"))
            stream.flush()

        yield write
