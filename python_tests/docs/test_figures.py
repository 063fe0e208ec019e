"""Each figure in the README is the one that a benchmark saved, and the manual stays short."""

import json
import re

from support.docs import PAGES, ROOT

RULES, CPU = (
    json.loads((ROOT / f"benchmarks/results/{x}.json").read_text()) for x in ("rules", "cpu")
)


def kept(scene, method, model="ibm-granite/granite-4.0-350m"):
    return RULES[model][scene][method]["checks_sound"]


def speed(rows, loop):
    (found,) = (
        x["vs stock"]
        for x in CPU["stages"]["generation"]["rows"]
        if (x["kind"], x["rows"], x["loop"]) == ("chats", rows, loop)
    )
    return found


def test_the_readme():
    section = (ROOT / "README.md").read_text().split("## What to expect")[1].split("\n## ")[0]
    rules = [("first turn", "no steering"), ("2 turns", "no steering")]
    rules += [("2 turns", "the default"), ("2 turns", "the rule repeated")]
    speeds = [(rows, loop) for rows in (16, 1) for loop in ("steered", "generate")]
    assert re.findall(r"\b\d[\d.]*\d%?", section) == [
        *(f"{kept(*x):.0%}" for x in rules),
        "16",
        *(f"{speed(*x):.1f}" for x in speeds),
    ]
    assert CPU["cores"] == 2 and speed(1, "llama.cpp, Q8_0") > speed(1, "generate")
    larger = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    assert kept("2 turns", "the rule repeated", larger) > kept("2 turns", "the default", larger)


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 15_000
