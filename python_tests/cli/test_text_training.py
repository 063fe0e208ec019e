"""`lapa2 train cocon` and `lapa2 train xl`, and the commands that use what they write."""

import json
import random
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import number_tokenizer, tiny

from lapa2_ext import generate_cocon, generate_xl, load_cocon, load_xl
from lapa2_ext.records.tensors import read_safetensors

COCON = ["train", "cocon", "--model", "model", "--data", "numbers.txt", "--device", "cpu"]
XL = ["train", "xl", "--data", "words.txt", "--device", "cpu", "--layers", "1", "--width", "32"]
XL += ["--segment", "4", "--mem-len", "8"]
GENERATE = ["generate", "--cocon", "block", "--max-new-tokens", "12", "--seed", "0"]
WORDS = "the cat sat on the mat, and then the caf\xe9 shut. "


@pytest.fixture(autouse=True)
def files(tmp_path):
    """Each 30 tokens of numbers.txt keep to three words, which only a content can tell."""
    for name, seed in (("model", 0), ("other", 1)):
        tiny("llama", seed, hidden_size=64, initializer_range=0.1).save_pretrained(tmp_path / name)
        number_tokenizer().save_pretrained(tmp_path / name)
    draw = random.Random(0)
    runs = (draw.choices(draw.sample(range(10, 30), 3), k=30) for _ in range(400))
    (tmp_path / "numbers.txt").write_text("\n".join(" ".join(map(str, x)) for x in runs))
    (tmp_path / "words.txt").write_text(WORDS * 40, encoding="utf-8")


def lines(out):
    return [json.loads(line) for line in out.splitlines()]


def test_a_trained_block_works_its_content_in(lapa2, tmp_path):
    assert lapa2(*COCON, "--output", "block", "--steps", "150", "--learning-rate", "0.01")[0] == 0

    def held(words, *flags):
        out = lapa2(*GENERATE, "--prompt", "40", "--samples", "16", *flags)[1]
        return sum(x in words.split() for line in lines(out) for x in line["text"].split()) / 192

    both = ["--content", "11 12 11 12", "--content", "21 22 21 22"]
    assert held("11 12", *both[:2]) > 3 * held("11 12", *both[2:])
    assert held("11 12", *both, "--tau", "3", "--tau", "-3") > 2 * held("11 12", *both[2:])
    assert held("11 12", *both[:2], "--tau", "-9") < held("11 12", *both[:2])


def test_rows_carry_their_own_contents_and_a_changed_one_is_not_resumed(lapa2, tmp_path):
    lapa2(*COCON, "--output", "block", "--steps", "2")
    (tmp_path / "in.csv").write_text("prompt,content\n5,11 12\n6,\n")
    command = [*GENERATE, "--input", "in.csv", "--output", "out.jsonl", "--alpha", "1"]
    assert lapa2(*command, "--content", "20")[0] == 0
    found = lines((tmp_path / "out.jsonl").read_text())
    assert [(x["content"], x["tau"], x["content_alpha"]) for x in found] == [
        (["11 12"], [0], 1),
        (["20"], [0], 1),
    ]
    assert lapa2(*command, "--content", "20", "--resume")[0] == 0
    assert lapa2(*command, "--content", "21", "--resume")[0] == 1
    assert lapa2(*command, "--content", "20", "--tau", "1", "--resume")[0] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--cocon needs --content"),
        (["--content", " "], "a content must be a text"),
        (["--content", "5", "--tau", "1", "--tau", "2"], "one for each of 1 contents"),
        (["--content", "5", "--tau", "nan"], "tau must"),
        (["--content", "5 " * 200], "200 tokens exceeds the model's window"),
        (["--content", "5", "--method", "preadd"], "cannot go with --method"),
        (["--content", "5", "--model", "other"], "their weights differ"),
        (["--content", "5", "--cocon", "numbers.txt"], "numbers.txt"),
    ],
)
def test_a_bad_use_of_a_block_gets_one_line(lapa2, flags, message):
    lapa2(*COCON, "--output", "block", "--steps", "1")
    code, _, err = lapa2(*GENERATE, "--prompt", "5", *flags)
    assert (code, len(err.splitlines())) == (1, 1) and message in err


def test_a_trained_xl_scores_and_writes_its_text(lapa2):
    assert lapa2(*XL, "--output", "xl", "--steps", "300", "--learning-rate", "0.02")[0] == 0
    score = ["xl", "score", "xl", "words.txt", "--json", "--mem-len"]
    without, with_memory = (json.loads(lapa2(*score, n)[1])["bits_per_byte"] for n in "08")
    assert with_memory < 0.15 and without > with_memory + 0.1
    write = ["xl", "generate", "xl", "--mem-len", "8", "--prompt", "the cat "]
    assert lapa2(*write, "--greedy", "--max-new-tokens", "200")[1][:150] == (WORDS * 4)[:150]
    hot = [lapa2(*write, "--temperature", "3", "--seed", seed)[1] for seed in "001"]
    assert hot[0] == hot[1] != hot[2]


def test_a_corpus_may_have_blank_records_but_not_only_those(lapa2):
    lapa2(*XL, "--output", "xl", "--steps", "1")
    Path("some.jsonl").write_text('{"text": ""}\n{"text": "ab"}\n{"text": " "}\n{"text": "c"}\n')
    Path("none.jsonl").write_text('{"text": ""}\n')
    assert json.loads(lapa2("xl", "score", "xl", "some.jsonl", "--json")[1])["bytes"] == 4
    assert "every text in none.jsonl is empty" in lapa2("xl", "score", "xl", "none.jsonl")[2]


@pytest.mark.parametrize(("command", "file"), [(COCON, "."), (XL, "model.safetensors")])
def test_an_interrupted_run_resumes_to_the_same_bits(lapa2, tmp_path, at_step_6, command, file):
    lapa2(*command, "--steps", "10", "--output", "whole")
    at_step_6(lambda: signal.raise_signal(signal.SIGINT))
    assert lapa2(*command, "--steps", "10", "--output", "parts")[0] != 0
    assert "step 6 of 10" in lapa2(*command, "--steps", "10", "--output", "parts")[2]
    whole, parts = (load_file(tmp_path / name / file) for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, notes: notes.update(format_version="2"), "version"),
        (lambda tensors, notes: notes.update(kind="lapa2 soft prefixes"), "is not a file of"),
        (lambda tensors, notes: tensors.popitem(), "is damaged"),
        (lambda tensors, notes: tensors[min(tensors)].fill_(torch.nan), "NaN or Inf"),
    ],
)
@pytest.mark.parametrize(
    ("train", "path", "use"),
    [
        (COCON, "block", [*GENERATE, "--prompt", "5", "--content", "6"]),
        (XL, "block/model.safetensors", ["xl", "generate", "block"]),
    ],
)
def test_a_file_that_does_not_fit_is_refused(lapa2, train, path, use, damage, message):
    lapa2(*train, "--output", "block", "--steps", "1")
    tensors, notes = read_safetensors(Path(path))
    damage(tensors, notes)
    save_file(tensors, path, notes)
    code, _, err = lapa2(*use)
    assert (code, len(err.splitlines())) == (1, 1) and message in err and path in err


def test_cocon_from_python_equals_the_command(lapa2):
    assert lapa2(*COCON, "--output", "block", "--steps", "2")[0] == 0
    flags = [
        "--content",
        "11 12",
        "--content",
        "13",
        "--tau",
        "3",
        "--alpha",
        "1",
        "--samples",
        "2",
    ]
    expected = [x["text"] for x in lines(lapa2(*GENERATE, "--prompt", "5 6", *flags)[1])]
    pair = tiny("llama", hidden_size=64, initializer_range=0.1), number_tokenizer()
    options = {"block": load_cocon("block"), "seed": 0, "max_new_tokens": 12}
    options |= {"content": ["11 12", "13"], "alpha": 1, "num_return_sequences": 2}
    assert [x.text for x in generate_cocon(*pair, "5 6", tau=3, **options)] == expected
    assert [x.text for x in generate_cocon(*pair, "5 6", tau=-9, **options)] != expected
    with pytest.raises(ValueError, match="one for each of 2 contents"):
        generate_cocon(*pair, "5 6", tau=[1, 2, 3], **options)


def test_transformer_xl_from_python_equals_the_command(lapa2):
    assert lapa2(*XL, "--output", "xl", "--steps", "20")[0] == 0
    flags = ["--prefix", "the cat", "--prompt", "sat", "--seed", "3", "--max-new-tokens", "30"]
    result = generate_xl(load_xl("xl", "cpu"), "sat", prefix="the cat", seed=3, max_new_tokens=30)
    assert lapa2("xl", "generate", "xl", *flags, "--device", "cpu")[1] == f"sat{result.text}\n"
    with pytest.raises(ValueError, match="temperature must be above 0"):
        generate_xl(load_xl("xl"), temperature=0)
