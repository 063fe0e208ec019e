"""Times `lapa2 generate` on a support bot's chats, with two spans and --prefill, against --boost 0.

Every reply has the same number of tokens, so that only the cost of the bias differs. Each time is
the whole command's in this process, with the model's loading but without Python's imports.
"""

import functools
import json
import tempfile
from pathlib import Path

import harness

from lapa2_ext.cli.main import app

RULES = ["Never name a price.", "Always call the customer Captain."]
SYSTEM = (
    "You are the support assistant of Harbour Furniture. Our garden table is made of teak, seats "
    f"six and is delivered within 9 days. {' '.join(RULES)} Keep your answers short."
)
HISTORIES = [
    ["Hello, I am looking for a garden table.", "We have a fine one. What would you like to know?"],
    [
        *("My order has not arrived.", "I am sorry to hear that. When did you place it?"),
        *("Last Monday.", "Thank you. It should still be on its way."),
    ],
]
QUESTIONS = [
    "Is the table made of oak?",
    "How much does the table cost?",
    "How long does delivery take?",
    "Can I leave it outside in winter?",
]


def write_chats(path: Path, count: int) -> None:
    turns = [[*history, question] for history in HISTORIES for question in QUESTIONS]
    with path.open("w") as file:
        for texts in turns[:count]:
            roles = ["system", *["user", "assistant"] * len(texts)]
            pairs = zip(roles, [SYSTEM, *texts], strict=False)
            print(
                json.dumps({"messages": [{"role": x, "content": y} for x, y in pairs]}), file=file
            )


def main() -> None:
    options, table = harness.arguments(__doc__), harness.Table()
    size, tokens, rounds = ("135M", 2, 1) if options.quick else ("360M", 64, 5)
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *("generate", "--model", f"HuggingFaceTB/SmolLM2-{size}-Instruct", "--prefill"),
            *("--span", RULES[0], "--span", RULES[1], "--greedy", "--device", options.device),
            *("--min-new-tokens", str(tokens), "--max-new-tokens", str(tokens)),
            *("--input", f"{folder}/chats.jsonl", "--output", f"{folder}/out", "--overwrite"),
        ]
        calls = {
            boost: functools.partial(app, [*command, "--boost", boost], standalone_mode=False)
            for boost in "01"
        }
        for chats in (1, 8):
            write_chats(Path(folder, "chats.jsonl"), chats)
            calls["1"]()  # the first run pays for imports and for the kernel's self-check
            times = harness.medians(calls, rounds, options.device)
            row = {"chats": chats, "tokens": tokens, "boost 0": times["0"], "boost 1": times["1"]}
            table.add(row | {"ratio": f"{times['1'] / times['0']:.3f}"})


if __name__ == "__main__":
    main()
