"""Each figure in the README's tables is the one that a benchmark saved."""

import json
import re

from support.docs import ROOT

RULES, CHAT = (
    json.loads((ROOT / f"benchmarks/results/{x}.json").read_text()) for x in ("rules", "cpu-chat")
)
GRANITE, OLMO = "ibm-granite/granite-4.0-350m", "allenai/OLMo-2-0425-1B-Instruct"
METHODS = "no steering", "the rule repeated", "the default", "resampling", "require"


def kept(model, scene, method):
    holds, replies = map(int, RULES[model][scene][method]["counts"]["holds"].split("/"))
    return f"{holds / replies:.0%}"


def test_the_readme():
    rows = (GRANITE, "clean"), (GRANITE, "drift"), (OLMO, "clean"), (OLMO, "exception")
    rules = [kept(x, y, z) for x, y in rows for z in METHODS[: 5 if x == GRANITE else 3]]
    speeds = [
        f"{row['tokens a second']:.0f}"
        for model in ("SmolLM2-360M", "granite-4.0-350m")
        for weights in ("llama.cpp, Q8_0", "bfloat16", "int8")
        for row in CHAT["stages"]["one_chat"]["rows"]
        if (row["model"], row["weights"]) == (model, weights)
    ]
    assert re.findall(r"\| (\d+%?)(?= \|)", (ROOT / "README.md").read_text()) == rules + speeds
    assert CHAT["cores"] == 2
