"""For the long studies: work kept in files, so that a stopped script goes on, and their tables."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lapa2_ext.hf import loading


def kept(path: Path, make: Callable[[], Any]) -> Any:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".partial")
        draft.write_text(json.dumps(make(), indent=1) + "\n")
        draft.replace(path)
    return json.loads(path.read_text())


@functools.lru_cache(maxsize=1)
def load(name: str) -> tuple[Any, Any]:
    return loading.load(name, loading.choose_device(None))


def cell(figures: dict[str, Any], key: str, form: str = ".2f") -> str:
    low, high = figures[f"{key}_interval"]
    return f"{figures[key]:{form}} ({low:{form}} to {high:{form}})"


def print_table(rows: list[dict[str, str]]) -> None:
    """As Markdown."""
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(cells), "|")
    print(flush=True)
