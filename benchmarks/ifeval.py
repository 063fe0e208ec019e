"""`require` on S-IFEval (Mu et al. 2025), with IFEval's own checks, which lm-eval ships.

Each row has `messages`, `prompt`, `instruction_id_list` and `kwargs`. The two checks that need
NLTK's downloaded data are left out, with their rows.
"""

import argparse
import json
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import runs
from lm_eval.tasks.ifeval import utils

from lapa2_ext import generate
from lapa2_ext.evaluation import intervals

NEED_DATA = {"length_constraints:number_sentences", "change_case:capital_word_frequency"}


def check_of(row: dict[str, Any]) -> Callable[[str], bool]:
    example = utils.InputExample(0, row["instruction_id_list"], row["prompt"], row["kwargs"])
    return lambda x: utils.test_instruction_following_strict(example, x).follow_all_instructions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--every", type=int, default=1, help="take one row in so many")
    options, table = parser.parse_args(), []
    rows = map(json.loads, options.rows.read_text(encoding="utf-8").splitlines())
    rows = [x for x in rows if NEED_DATA.isdisjoint(x["instruction_id_list"])][:: options.every]
    checks, chats = [*map(check_of, rows)], [row["messages"] for row in rows]
    methods = {"no steering": {"boost": 0}, "the default": {}}
    for name, settings in (methods | {"require": {"require": [[x] for x in checks]}}).items():
        with warnings.catch_warnings(action="ignore"):
            loaded = runs.load(options.model, options.dtype)
            replies = generate(*loaded, chats, do_sample=False, batch_size=32, **settings)
        holds = [check(reply.answer) for check, reply in zip(checks, replies, strict=True)]
        cells = {"holds": runs.cell(intervals.proportion(holds).under("holds"), "holds")}
        cells["tries"] = f"{statistics.mean(reply.tries for reply in replies):.1f}"
        cells["unreported"] = str(
            sum(not (x or y.failed) for x, y in zip(holds, replies, strict=True))
        )
        table.append({f"{len(rows)} rows": name, **cells})
    runs.print_table(table)


if __name__ == "__main__":
    main()
