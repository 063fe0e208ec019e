"""Writes python_tests/data/v1. Its files must come from the release 7bcfdeb, so run it there:

PYTHONPATH=RELEASE:RELEASE/python_tests python write_v1.py FOLDER
"""

import contextlib
import json
import os
import random
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from support.models import Recorder, number_tokenizer, tiny
from support.summarizers import document, tiny_summarizer
from transformers import AutoModelForSeq2SeqLM

from lapa2_ext import Air, Constant, HeadFloor, LengthAware, ShareFloor, generate
from lapa2_ext.cli.main import main
from lapa2_ext.training import loop

_GENERATE = "generate --model model --input prompts.csv --max-new-tokens 8 --samples 2 --seed 1"
_PREFIX = [*_GENERATE.split(), "--prefix", "5 6"]
RESULTS = {
    "default.jsonl": _PREFIX,
    "default.csv": _PREFIX,
    "floor.tsv": [*_PREFIX, "--floor", "0.6", "--anchor"],
    "bias.jsonl": [*_PREFIX, "--bias", "2", "--echo-guard"],
    "alpha.jsonl": [*_PREFIX, "--alpha", "1.5", "--anchor-alpha", "1"],
    "chat.jsonl": [*_GENERATE.split(), "--system", "5 6 7"],
    "air.jsonl": f"{_GENERATE} --method air --prefixes prefixes.safetensors --target a".split(),
    "cocon.jsonl": f"{_GENERATE} --cocon block.safetensors --content 11 --floor 0.5".split(),
    "summaries.jsonl": [
        *("summarize", "--model", "summarizer", "--input", "articles.jsonl"),
        *("--length", "5", "--exact"),
    ],
}
_XL = "train xl --data numbers.txt --layers 1 --width 4 --heads 1 --segment 4 --mem-len 4"
_COCON = "train cocon --model model --data numbers.txt --no-mixed-precision"
TRAININGS = {  # each is also kept as it stood after two steps
    "xl": f"{_XL} --steps 4".split(),
    "block.safetensors": f"{_COCON} --steps 4".split(),
}
SETTINGS = {
    "alpha": {"alpha": [1.5, 0.5], "anchor": True},
    "layers": {"schedule": LengthAware(2), "layers": [0]},
    "constant": {"schedule": Constant(-2), "anchor_alpha": 1},
    "share floor": {"schedule": ShareFloor(0.6), "anchor": True},
    "head floor": {"schedule": HeadFloor(0.5, 2, True)},
    "air": {"prefix": None, "method": Air("5 6", "7 8", 3), "alpha": 1, "anchor": True},
    "chat": {"prefix": None, "system": ["5 6 7", "8"], "alpha": 1, "anchor": True},
}


def scores_of(model, tokenizer, settings):
    seen = Recorder()
    options = {"prefix": "5 6 7", "max_new_tokens": 5, "seed": 0, "logits_processor": [seen]}
    generate(model, tokenizer, ["20", "30 31 32"], **options | settings)
    return seen.scores


def lapa2(*arguments):
    with mock.patch("sys.argv", ["lapa2", *arguments]), contextlib.suppress(SystemExit):
        main()


def write_inputs():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "head_dim": 4}
    model, tokenizer, draw = tiny("llama", **sizes), number_tokenizer(), random.Random(0)
    tokenizer.chat_template = (
        "{% for m in messages %}<s> {{ {'system': 2, 'user': 3}[m.role] }} {{ m.content }} "
        "{% endfor %}<s> 4"
    )
    for part in (model, tokenizer):
        part.save_pretrained("model")
    Path("prompts.csv").write_text("id,prompt,alpha\n001,20,0.5\n002,30 31,\n003,5 6 40 5,\n")
    Path("numbers.txt").write_text(" ".join(str(draw.randrange(10, 30)) for _ in range(300)))
    texts = [document(draw, 3) for _ in range(3)]
    rows = [{"article": x, "summary": x.partition(".")[0] + ".", "id": x[:6]} for x in texts]
    Path("articles.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return model, tokenizer


def train():
    t5, words = tiny_summarizer("t5", trained=False)
    t5.config.update({"d_model": 8, "d_ff": 8, "d_kv": 2, "num_layers": 1, "num_decoder_layers": 1})
    for part in (AutoModelForSeq2SeqLM.from_config(t5.config), words):
        part.save_pretrained("summarizer-start")
    command = "train summarizer --model summarizer-start --data articles.jsonl --output summarizer"
    lapa2(*command.split(), "--steps", "2", "--lbd-steps", "0", "--no-mixed-precision")
    for path in Path("summarizer-start").iterdir():
        path.unlink()
    Path("summarizer-start").rmdir()

    Path("labels.csv").write_text("text,label\n10 11 12,a\n50 51 52,b\n")
    command = "train prefix --model model --data labels.csv --output prefixes.safetensors"
    lapa2(*command.split(), "--steps", "4", "--slots", "2", "--learning-rate", "0.05")
    Path("labels.csv").unlink()

    batch = loop._batch

    def interrupted(examples, step, settings):
        if step == 1:
            signal.raise_signal(signal.SIGINT)
        return batch(examples, step, settings)

    for name, command in TRAININGS.items():
        lapa2(*command, "--output", name)
        with mock.patch.object(loop, "_batch", interrupted):
            lapa2(*command, "--output", f"unfinished-{name}")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    torch.manual_seed(0)
    model_and_tokenizer = write_inputs()
    train()
    for name, command in RESULTS.items():
        lapa2(*command, "--output", name)
    scores = {name: scores_of(*model_and_tokenizer, own) for name, own in SETTINGS.items()}
    save_file(scores, "scores.safetensors")
