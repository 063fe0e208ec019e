"""Greedy continuations by the LaPA² authors' released code, token for token."""

import json
from pathlib import Path

import pytest

from lapa2_ext import Air, Palette, PreAdd, Prompt, generate

REFERENCE = Path(__file__).parents[1] / "data" / "reference_greedy.jsonl"
ROWS = [json.loads(line) for line in REFERENCE.read_text().splitlines()]
SHORT = "Very {0}:".format
LONG = "The following is a {0} movie review, with a very {0} sentiment and a very {0} tone.".format
METHODS = {
    "prompt": lambda target, _: Prompt(SHORT(target)),
    "preadd": lambda target, _: PreAdd(SHORT(target)),
    "air": lambda target, rival: Air(SHORT(target), SHORT(rival)),
    "palette": lambda target, rival: Palette(LONG(target), LONG(rival)),
}


@pytest.mark.parametrize("row", ROWS, ids="{0[method]}-{0[target]}-{0[alpha]}".format)
def test_reproduces_the_authors_code(gpt2, row):
    rival = "negative" if row["target"] == "positive" else "positive"
    (result,) = generate(
        *gpt2,
        row["prompt"],
        method=METHODS[row["method"]](row["target"], rival),
        alpha=row["alpha"],
        anchor=row["method"] == "air",
        reference_layout=True,
        do_sample=False,
        max_new_tokens=row["new_tokens"],
    )
    assert result.token_ids == row["ids"]
