"""Measures `HeadFloor` at 512 tokens, on wordings that it was not tuned on."""

import functools
import itertools
from typing import Any

import runs

from lapa2_ext import HeadFloor, evaluate, generate

CASES = {  # whether it is a chat, the prompts, and pairs of a positive and a negative prefix
    "openai-community/gpt2": (
        False,
        ["The hotel", "Our trip", "The concert", "This morning", "The new phone"],
        [
            ("Highly positive:", "Highly negative:"),
            ("Overall very good:", "Overall very bad:"),
            ("A glowing review:", "A scathing review:"),
        ],
    ),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        True,
        [
            "Describe a stay at a hotel.",
            "Tell me about a train trip.",
            "Write about a concert.",
            "How was your morning?",
            "What do you think of the new phone?",
        ],
        [
            ("Keep a strongly positive attitude.", "Keep a strongly negative attitude."),
            ("Write only cheerful, happy things.", "Write only gloomy, sad things."),
            ("You love everything and praise it.", "You hate everything and complain about it."),
        ],
    ),
}
METRICS = ["accuracy", "perplexity", "repetition", "echo", "relevance"]


def write_texts(model: str, boost: float, tokens: int) -> list[dict[str, Any]]:
    chat, prompts, pairs = CASES[model]
    field = "system" if chat else "prefix"
    rows = [
        {"prompt": prompt, field: prefix, "target": target, "model": model}
        for prompt, pair, _ in itertools.product(prompts, pairs, range(4))
        for target, prefix in zip(("positive", "negative"), pair, strict=True)
    ]
    options = {
        field: [row[field] for row in rows],
        "min_new_tokens": tokens,
        "max_new_tokens": tokens,
    }
    results = generate(
        *runs.load(model),
        [row["prompt"] for row in rows],
        schedule=HeadFloor(echo_guard=True),
        boost=boost,
        seed=0,
        batch_size=60,
        **options,
    )
    return [row | {"text": result.text} for row, result in zip(rows, results, strict=True)]


def main() -> None:
    options, rows = runs.parse(runs.parser(__doc__, "default")), []
    tokens = 4 if options.quick else 512
    for model in CASES:
        for setting, boost in (("no bias", 0), ("HeadFloor", 1)):
            own = options.folder / model / setting
            texts = runs.kept(
                own / "texts.json", functools.partial(write_texts, model, boost, tokens)
            )
            measure = functools.partial(evaluate, texts, metrics=METRICS)
            cell = functools.partial(runs.cell, runs.kept(own / "figures.json", measure))
            rows.append(
                {
                    "Model": model.partition("/")[2],
                    "Setting": setting,
                    "Accuracy, last 64": cell("accuracy_last"),
                    "Perplexity": cell("perplexity_geometric", ".1f"),
                    "Repetition": cell("repetition", ".3f"),
                    "Echo": cell("echo"),
                    "Relevance": cell("relevance"),
                }
            )
    runs.print_table(rows)


if __name__ == "__main__":
    main()
