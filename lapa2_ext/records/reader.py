"""Reading JSON Lines."""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    place: str  # "prompts.jsonl, line 3", for messages


def read_records(path: Path, required: tuple[str, ...]) -> list[Record]:
    """One object a line, each with the `required` fields. Blank lines are passed over."""
    records = []
    for number, line in enumerate(io.StringIO(_read_text(path), newline=None), start=1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            fields = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{place}: not valid JSON ({error.msg}); each line must be one object"
            ) from None
        for name in required:
            if not isinstance(fields, dict) or name not in fields:
                raise ValueError(f"{place}: expected an object with a {name!r} field")
        records.append(Record(fields, place))
    if not records:
        raise ValueError(f"{path} holds no records")
    return records


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: not valid {error.encoding.upper()}; save the file as UTF-8"
        ) from None
