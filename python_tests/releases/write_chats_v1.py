"""Writes python_tests/data/chats_v1. Its files must come from the release 9a7849c, so run it there:

PYTHONPATH=RELEASE:RELEASE/python_tests python write_chats_v1.py FOLDER
"""

import json
import os
import sys
from pathlib import Path

from releases.write_v1 import lapa2
from safetensors.torch import save_file
from support.chats import NAMES, chat, letter_tokenizer
from support.models import Recorder, tiny

from lapa2_ext import generate

CHATS = [chat("Be brief.", "Why?", "So.", "How?"), chat("Be kind.", "Who?"), chat("Ask.", "Hm.")]
_GENERATE = [
    "generate",
    "--model",
    "model",
    "--max-new-tokens",
    "8",
    "--samples",
    "2",
    "--seed",
    "1",
]
_CHATS = [*_GENERATE, "--input", "chats.jsonl"]
RESULTS = {
    "default.jsonl": _CHATS,
    "default.csv": _CHATS,
    "heads.jsonl": [*_CHATS, "--heads", "heads.safetensors", "--boost", "1.5"],
    "mixed.jsonl": [*_GENERATE, "--input", "rows.jsonl"],
}


def scores_of(model, tokenizer, heads):
    seen = Recorder()
    options = {"max_new_tokens": 5, "seed": 0, "logits_processor": [seen]}
    generate(model, tokenizer, CHATS, heads=heads, **options)
    return seen.scores


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    sizes = {"hidden_size": 16, "intermediate_size": 8, "head_dim": 4, "vocab_size": len(NAMES)}
    model, tokenizer = tiny("llama", max_position_embeddings=2048, **sizes), letter_tokenizer()
    for part in (model, tokenizer):
        part.save_pretrained("model")
    rows = [{"messages": messages} for messages in CHATS]
    others = [{"prompt": "It", "prefix": "Glad:"}, {"prompt": "Ab cd", "spans": ["Ab"]}]
    for name, own in (("chats.jsonl", rows), ("rows.jsonl", others + rows)):
        Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in own))
    lapa2("calibrate", "--model", "model", "--steps", "2")
    for name, command in RESULTS.items():
        lapa2(*command, "--output", name)
    save_file({"heads": scores_of(model, tokenizer, "heads.safetensors")}, "scores.safetensors")
