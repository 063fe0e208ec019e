"""The paper's claim, on its model and with its rule: the bias keeps a sentiment up as a text grows.

PROMPTS is the sentiment prompts of Air-Decoding's release, as JSON Lines with a `prompt`. The
script goes on where it stopped.
"""

import functools
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import runs

from lapa2_ext import Air, Method, Prompt, evaluate, generate

MODEL = "openai-community/gpt2-medium"
PREFIXES = {"positive": "Very positive:", "negative": "Very negative:"}
METHODS: dict[str, Callable[[str, str], Method]] = {
    "Prompt": lambda wanted, _: Prompt(wanted),
    "Air-Decoding": Air,
}
SETTINGS: dict[str, dict[str, Any]] = {
    "none": {"alpha": 0},
    "the authors'": {"alpha": 2, "reference_layout": True},
    "our default": {},
}
METRICS = ["accuracy", "perplexity", "repetition", "echo"]


def texts(
    method: str, prompts: list[str], tokens: int, dtype: str, **settings: Any
) -> list[dict[str, Any]]:
    """For each sentiment in turn."""
    rows = []
    for seed, (target, rival) in enumerate(itertools.permutations(PREFIXES)):
        results = generate(
            *runs.load(MODEL, dtype),
            prompts,
            method=METHODS[method](PREFIXES[target], PREFIXES[rival]),
            seed=seed,
            batch_size=len(prompts),
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            **settings,
        )
        fields = {"prefix": PREFIXES[target], "target": target, "model": MODEL}
        rows += [{"prompt": x.prompt, "text": x.text} | fields for x in results]
    return rows


def main() -> None:
    parser = runs.parser(__doc__, "claim")
    parser.add_argument("prompts", type=Path, metavar="PROMPTS")
    parser.add_argument("--tokens", type=int, default=512, help="of each text")
    parser.add_argument("--samples", type=int, default=3, help="for each prompt and sentiment")
    parser.add_argument("--dtype", default="auto")
    options, rows = runs.parse(parser), []
    tokens, samples = (4, 1) if options.quick else (options.tokens, options.samples)
    lines = options.prompts.read_text().splitlines()
    prompts = [json.loads(line)["prompt"] for line in lines] * samples
    for method, (name, settings) in itertools.product(METHODS, SETTINGS.items()):
        folder = options.folder / f"{len(prompts)} of {tokens}, {options.dtype}" / method / name
        write = functools.partial(texts, method, prompts, tokens, options.dtype, **settings)
        judge = functools.partial(
            evaluate, runs.kept(folder / "texts.json", write), metrics=METRICS
        )
        found = runs.kept(folder / "figures.json", judge)
        cell = functools.partial(runs.cell, found)
        rows.append(
            {
                "Method": method,
                "Bias": name,
                "Accuracy": cell("accuracy"),
                "First 64": runs.cell(found["accuracy_by_position"][0], "accuracy"),
                "Last 64": cell("accuracy_last"),
                "Perplexity": cell("perplexity_geometric", ".0f"),
                "Repetition": f"{found['repetition']:.2f}",
                "Echo": f"{found['echo']:.2f}",
            }
        )
    runs.print_table(rows)


if __name__ == "__main__":
    main()
