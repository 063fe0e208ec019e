import itertools
import json
import random
import re
import signal

import pytest
import torch
from safetensors.torch import load_file
from support.models import number_tokenizer, tiny

from lapa2_ext.training import loop

TRAIN = ["train", "prefix", "--model", "model", "--data", "data.jsonl", "--device", "cpu"]
SHORT = [*TRAIN, "--steps", "12", "--contrastive"]
WORDS = {2: range(10, 20), 3: range(50, 60)}


@pytest.fixture(autouse=True)
def files(tmp_path):
    """A tiny model, and texts whose label decides their words."""
    tiny("llama", hidden_size=64, head_dim=32, initializer_range=0.1).save_pretrained(
        tmp_path / "model"
    )
    number_tokenizer().save_pretrained(tmp_path / "model")
    draw = random.Random(0)
    rows = [
        {"text": " ".join(map(str, draw.choices(words, k=draw.randint(5, 12)))), "label": label}
        for label, words in [*WORDS.items()] * 50
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize("method", ["prefix-tuning", "contrastive"])
def test_trained_prefixes_steer(lapa2, tmp_path, method):
    flags = ["--contrastive"] * (method == "contrastive")
    code, _, err = lapa2(
        *TRAIN, "--output", "p", "--steps", "60", "--learning-rate", "0.01", *flags
    )
    first, *_, last = map(float, re.findall(r"held-out loss ([\d.]+)", err))
    assert code == 0 and last < first - 1
    assert {path.name for path in tmp_path.iterdir()} == {"data.jsonl", "model", "p"}
    assert load_file(tmp_path / "p")["keys.0"].shape == (2, 2, 10 if flags else 20, 32)

    command = ["generate", "--model", "model", "--prefixes", "p", "--max-new-tokens", "10"]
    command += ["--prompt", "30", "--samples", "8", "--seed", "0", "--top-k", "5"]
    for (label, words), air in itertools.product(WORDS.items(), [[], ["--method", "air"]]):
        out = lapa2(*command, "--target", str(label), *air)[1]
        lines = [json.loads(line) for line in out.splitlines()]
        assert (lines[0]["method"], lines[0]["target"]) == ("air" if air else method, str(label))
        said = [int(word) for line in lines for word in line["text"].split()]
        assert sum(word in words for word in said) > 0.6 * 80  # a tenth by chance
    assert "--target must choose among the labels 2, 3" in lapa2(*command)[2]
    assert "has no label '4', only 2, 3" in lapa2(*command, "--target", "4")[2]


def crash():
    raise RuntimeError("the power failed")


@pytest.mark.parametrize("how", ["Ctrl-C", "crash"])
def test_an_interrupted_run_resumes_to_the_same_bits(lapa2, tmp_path, monkeypatch, at_step_6, how):
    lapa2(*SHORT, "--output", "whole")
    monkeypatch.setattr(loop, "_SAVE_SECONDS", 0 if how == "crash" else 1e9)
    at_step_6(crash if how == "crash" else lambda: signal.raise_signal(signal.SIGINT))
    assert lapa2(*SHORT, "--output", "parts")[0] != 0
    assert not (tmp_path / "parts").exists()
    code, _, err = lapa2(*SHORT, "--output", "parts")
    assert code == 0 and f"step {5 if how == 'crash' else 6} of 12, held-out" in err
    whole, parts = (load_file(tmp_path / name) for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)


def test_a_changed_run_is_not_resumed(lapa2, tmp_path, at_step_6):
    at_step_6(lambda: signal.raise_signal(signal.SIGTERM))
    lapa2(*SHORT, "--output", "p")
    with (tmp_path / "data.jsonl").open("a") as data:
        data.write('\n{"text": "10 11", "label": 2}')
    code, _, err = lapa2(*SHORT, "--output", "p", "--seed", "1")
    assert code == 1 and "differs in seed, data; --restart" in err
    assert lapa2(*SHORT, "--output", "p", "--restart")[0] == 0
    assert "--overwrite" in lapa2(*SHORT, "--output", "p")[2]


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        ('{"text": "5 6"}', [], "line 1: there is no 'label'"),
        ('{"text": null, "label": "a"}', [], "line 1: the text must be a string"),
        ('{"text": "5 6", "label": ["a"]}', [], "line 1: the label must be"),
        ('{"text": "5 6", "label": "a"}', ["--contrastive"], "needs two labels"),
        ('{"text": "5", "label": "a"}', [], "'a' has no text of two tokens"),
        ('{"text": "5 6", "label": "a"}', ["--max-tokens", "120"], "the model's window of 128"),
        ('{"text": "5 6", "label": "a"}', ["--learning-rate", "nan"], "--learning-rate must"),
    ],
)
def test_bad_input_gets_one_line(lapa2, tmp_path, data, flags, message):
    (tmp_path / "data.jsonl").write_text(data)
    code, _, err = lapa2(*TRAIN, "--output", "p", *flags)
    assert (code, len(err.splitlines())) == (1, 1) and message in err
