"""For the long studies: work kept in files, so that a stopped script goes on, and their tables."""

import argparse
import csv
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lapa2_ext.hf import loading


def parser(description: str | None, folder: str) -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=raw)
    parser.add_argument("--folder", type=Path, default=Path("build", folder), help="for the work")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to rehearse the run")
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """A rehearsal's work must not be taken for the study's."""
    options = parser.parse_args()
    options.folder /= "quick" * options.quick
    options.folder.mkdir(parents=True, exist_ok=True)
    return options


def kept(path: Path, make: Callable[[], Any]) -> Any:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".partial")
        draft.write_text(json.dumps(make(), indent=1) + "\n")
        draft.replace(path)
    return json.loads(path.read_text())


@functools.lru_cache(maxsize=1)
def load(name: str, dtype: str = "auto") -> tuple[Any, Any]:
    return loading.load(name, loading.choose_device(None), dtype)


def cell(figures: dict[str, Any], key: str, form: str = ".2f") -> str:
    low, high = figures[f"{key}_interval"]
    return f"{figures[key]:{form}} ({low:{form}} to {high:{form}})"


def print_table(rows: list[dict[str, str]]) -> None:
    """As Markdown."""
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(cells), "|")
    print(flush=True)


def save_table(path: Path, rows: list[dict[str, str]]) -> None:
    """As CSV, with the ends of each interval in columns of their own."""
    lines = []
    for row in rows:
        lines.append(line := {})
        for name, text in row.items():
            found = re.fullmatch(r"(\S+) \((\S+) to (\S+)\)", text)
            names = (name, f"{name} low", f"{name} high")
            line |= zip(names, found.groups() if found else [text], strict=False)
    with path.open("w", newline="", encoding="utf-8") as file:
        columns = [*dict.fromkeys(name for line in lines for name in line)]
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(lines)
