"""Generated texts and their figures, kept in a folder so that a stopped script goes on."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import lapa2_ext
from lapa2_ext.hf import loading


class Group(NamedTuple):
    """One call of `generate`."""

    target: str | None
    echoes: list[str]  # the text prefixes
    options: dict[str, Any]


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


def texts(
    folder: Path, model: str, prompts: list[str], groups: list[Group], count: int, tokens: int
) -> list[dict[str, Any]]:
    """`count` texts of exactly `tokens` tokens, spread over the groups and the prompts."""

    def generate(seed: int, group: Group) -> list[dict[str, Any]]:
        own = [prompts[i % len(prompts)] for i in range(count // len(groups))]
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        branches = len(group.options["method"].branches())
        results = lapa2_ext.generate(
            *load(model), own, seed=seed, batch_size=64 // branches, **lengths, **group.options
        )
        fields = {"system" if group.options.get("chat") else "prefix": group.echoes}
        return [{**vars(r), **fields, "target": group.target, "model": model} for r in results]

    return [
        text
        for seed, group in enumerate(groups)
        for text in kept(folder / f"texts-{seed}.json", functools.partial(generate, seed, group))
    ]


def cell(figures: dict[str, Any], key: str, form: str = ".2f") -> str:
    low, high = figures[f"{key}_interval"]
    return f"{figures[key]:{form}} ({low:{form}} to {high:{form}})"


def print_table(rows: list[dict[str, str]]) -> None:
    """As Markdown."""
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(cells), "|")
    print(flush=True)
