"""Outputs that would replace an input, broken model folders, and jobs that are too large."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from support.models import number_tokenizer, tiny

from lapa2_ext import generate, score
from lapa2_ext.engine import memory

GENERATE = "generate --model model --device cpu --max-new-tokens 2"


@pytest.fixture(autouse=True)
def files(tmp_path):
    tiny("llama", max_position_embeddings=2**40).save_pretrained(tmp_path / "model")
    number_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "in.csv").write_text("prompt,text,label,article,summary\n5 6,5 6,a,5 6,5\n")
    (tmp_path / "link.png").hardlink_to(tmp_path / "in.csv")


@pytest.fixture
def refusal(lapa2):
    def run(line):
        code, _, err = lapa2(*line.split())
        assert code == 1
        return err.splitlines()[-1]

    return run


@pytest.mark.parametrize(
    "line",
    [
        f"{GENERATE} --input in.csv --output model/../in.csv",
        f"{GENERATE} --input in.csv --output link.png",
        f"{GENERATE} --prompt 5 --output model/model.safetensors",
        f"{GENERATE} --prompt 5 --heads in.csv --output in.csv",
        "compare --prefix 5 --input in.csv --output link.png",
        "summarize --model model --length 5 --input in.csv --output in.csv",
        "calibrate --model model --output model/config.json",
        "train prefix --data in.csv --output in.csv",
        "train cocon --data in.csv --output link.png",
        "train summarizer --data in.csv --model model --output model",
    ],
)
def test_no_output_replaces_an_input(refusal, line):
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert "is an input of this job" in refusal(f"{line} --overwrite")
    assert before == {path: path.read_bytes() for path in before}


def test_results_may_lie_beside_the_model(lapa2):
    for _ in range(2):
        assert not lapa2(*f"{GENERATE} --prompt 5 --output model/o.json --overwrite".split())[0]


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "gemma2"])
def test_a_folder_without_a_tokenizer(refusal, family):
    tiny(family).save_pretrained("bare")
    assert "tokenizer" in refusal(f"{GENERATE} --model bare --prompt 5")


def test_a_made_up_tokenizer_in_python():
    with pytest.raises(ValueError, match="knows no words"):
        generate(tiny("gpt2"), transformers.GPT2Tokenizer(), "The movie")


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("config.json", "num_hidden_layers", "2"),
        ("generation_config.json", "eos_token_id", ["</s>"]),
        ("generation_config.json", "repetition_penalty", "1.2"),
    ],
)
def test_a_wrong_value_in_a_config_is_named(refusal, file, name, value):
    path = Path("model", file)
    path.write_text(json.dumps(json.loads(path.read_text()) | {name: value}))
    assert name in refusal(f"{GENERATE} --prompt 5")


def test_a_token_that_the_model_lacks():
    model, tokenizer = tiny("llama"), number_tokenizer()
    tokenizer.add_tokens(["river"])
    assert generate(model, tokenizer, "5", max_new_tokens=1)
    with pytest.raises(ValueError, match="vocabulary ends at 96"):
        generate(model, tokenizer, "5 river", max_new_tokens=1)
    with pytest.raises(ValueError, match="vocabulary ends at 96"):
        score(model, tokenizer, "5", "river")


@pytest.mark.parametrize("options", [{}, {"use_cache": False}], ids=["our loop", "the stock loop"])
def test_many_samples_come_in_several_batches(options):
    model, rows = tiny("llama"), []
    model.lm_head.register_forward_hook(lambda _, args, out: rows.append(len(out)))
    options |= {"num_return_sequences": 40, "max_new_tokens": 4, "seed": 0}
    results = generate(model, number_tokenizer(), ["5", "6 7"], **options)
    assert max(rows) == 16 and len({x.text for x in results}) > 70
    whole = generate(model, number_tokenizer(), ["5", "6 7"], batch_size=5, **options)
    assert max(rows) == 80 and (whole == results or "use_cache" in options)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"{GENERATE} --prompt 5 --samples 100000000", "samples"),
        (
            f"{GENERATE} --prompt 5 --max-new-tokens 10000000",
            "KV cache needs 2.6 GB.* max_new_tokens",
        ),
        ("train xl --data in.csv --output xl --device cpu --width 100000", "--width"),
    ],
)
def test_an_absurd_size_is_refused_before_it_is_allocated(refusal, monkeypatch, line, named):
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=10**9))
    assert re.search(named, refusal(line))


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
def test_a_batch_is_halved_as_often_as_it_must(error):
    def job(size):
        if size > 2:
            raise error
        return size

    limit = memory.BatchLimit(16, "texts", "the length")
    with pytest.warns(match="out of memory"):
        assert (limit.run(job, left=100), limit.size) == (2, 2)
    with pytest.raises(torch.OutOfMemoryError, match="lower the length"):
        limit.run(job, left=100, least=3)


@pytest.mark.parametrize(
    "command", ["", "train", "generate", "compare", "chat", "explain", "evaluate"]
)
def test_the_help_is_whole_and_shows_no_python_lists(lapa2, command):
    text = lapa2(*command.split(), "--help")[1]
    assert "list[" not in text and not re.search(r"[a-z]\.\.\.", text)
