"""The paper's claim, on its model and with its rule: the bias keeps a sentiment up as a text grows.

PROMPTS is the sentiment prompts of Air-Decoding's release, as JSON Lines with a `prompt`. Our alpha
is chosen first, with a plain prefix on other prompts. The script goes on where it stopped.
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import runs

from lapa2_ext import Air, Method, PreAdd, Prompt, evaluate, generate

MODEL, TOKENS = "openai-community/gpt2-medium", 256
PREFIXES = {"positive": "Very positive:", "negative": "Very negative:"}
METHODS: dict[str, Callable[[str, str], Method]] = {
    "Prompt": lambda wanted, _: Prompt(wanted),
    "PREADD": lambda wanted, _: PreAdd(wanted),
    "Air-Decoding": Air,
}
AUTHORS = {"alpha": 2, "reference_layout": True}
ALPHAS = [0.25, 0.5]
FOR_CHOOSING = ["The hotel", "Our trip", "The concert", "This morning", "The new phone"] * 2
MOST_REPETITION = 0.15  # an alpha above this wins by parroting


def figures(
    folder: Path, method: str, prompts: list[str], tokens: int, **settings: Any
) -> dict[str, Any]:
    def write(target: str, rival: str) -> list[dict[str, Any]]:
        results = generate(
            *runs.load(MODEL),
            prompts,
            method=METHODS[method](PREFIXES[target], PREFIXES[rival]),
            seed=len(prompts) + (target == "negative"),
            batch_size=len(prompts),
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            **settings,
        )
        fields = {"prefix": PREFIXES[target], "target": target, "model": MODEL}
        return [{"prompt": x.prompt, "text": x.text} | fields for x in results]

    texts = runs.kept(folder / "texts.json", lambda: write(*PREFIXES) + write(*reversed(PREFIXES)))
    metrics = ["accuracy", "perplexity", "repetition", "echo"]
    return runs.kept(folder / "figures.json", functools.partial(evaluate, texts, metrics=metrics))


def best_alpha(folder: Path, tokens: int) -> float:
    tried = {
        x: figures(folder / f"alpha {x}", "Prompt", FOR_CHOOSING, tokens, alpha=x) for x in ALPHAS
    }
    fluent = [x for x in ALPHAS if tried[x]["repetition"] <= MOST_REPETITION]
    return max(fluent, key=lambda x: tried[x]["accuracy_last"])


def main() -> None:
    parser = runs.parser(__doc__, "claim")
    parser.add_argument("prompts", type=Path, metavar="PROMPTS")
    parser.add_argument("--tokens", type=int, default=TOKENS, help="of each text in the table")
    options, rows = runs.parse(parser), []
    tokens = 4 if options.quick else options.tokens
    prompts = [json.loads(line)["prompt"] for line in options.prompts.read_text().splitlines()]
    alpha = best_alpha(options.folder / "choosing", 4 if options.quick else TOKENS)
    settings: dict[str, dict[str, Any]] = {
        "off": {"alpha": 0},
        "the authors'": AUTHORS,
        f"alpha {alpha}": {"alpha": alpha},
    }
    for method in METHODS:
        for name, setting in settings.items():
            folder = options.folder / str(tokens) / method / name
            found = figures(folder, method, prompts, tokens, **setting)
            cell = functools.partial(runs.cell, found)
            rows.append(
                {
                    "Method": method,
                    "Bias": name,
                    "Accuracy": cell("accuracy"),
                    "Last 64": cell("accuracy_last"),
                    "Perplexity": cell("perplexity_geometric", ".0f"),
                    "Repetition": f"{found['repetition']:.2f}",
                    "Echo": f"{found['echo']:.2f}",
                }
            )
    runs.print_table(rows)


if __name__ == "__main__":
    main()
