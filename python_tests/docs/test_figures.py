"""Each figure in the README is the one that a benchmark saved."""

import json
import re

from support.docs import ROOT

RULES, CPU = (
    json.loads((ROOT / f"benchmarks/results/{x}.json").read_text()) for x in ("rules", "cpu")
)


def kept(scene, method, model="ibm-granite/granite-4.0-350m"):
    holds, replies = map(int, RULES[model][scene][method]["counts"]["holds"].split("/"))
    return holds / replies


def speed(rows, loop):
    (found,) = (
        x["vs stock"]
        for x in CPU["stages"]["generation"]["rows"]
        if (x["kind"], x["rows"], x["loop"]) == ("chats", rows, loop)
    )
    return found


def test_the_readme():
    section = (ROOT / "README.md").read_text().split("## What to expect")[1].split("\n## ")[0]
    rules = [(x, y) for x in ("clean", "drift") for y in ("no steering", "the default", "require")]
    speeds = [(rows, loop) for rows in (16, 1) for loop in ("steered", "generate")]
    assert re.findall(r"\b\d[\d.]*\d%?", section) == [
        *(f"{kept(*x):.0%}" for x in rules),
        "16",
        *(f"{speed(*x):.1f}" for x in speeds),
    ]
    assert CPU["cores"] == 2 and speed(1, "llama.cpp, Q8_0") > speed(1, "generate")
