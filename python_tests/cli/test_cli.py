import json
import subprocess
import sys
from unittest.mock import ANY

import pytest

from lapa2_ext import HeadFloor, generate

GENERATE = ["generate", "--model", "distilbert/distilgpt2", "--max-new-tokens", "8"]
POSITIVE = [*GENERATE, "--prefix", "Very positive:"]


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_one_prompt_streams_and_is_recorded(lapa2, distilgpt2, tmp_path):
    code, out, _ = lapa2(*POSITIVE, "--prompt", "The movie", "--seed", "3", "--output", "o.jsonl")
    (expected,) = generate(
        *distilgpt2, "The movie", prefix="Very positive:", seed=3, max_new_tokens=8
    )
    assert (code, out) == (0, f"The movie{expected.text}\n")
    assert lines((tmp_path / "o.jsonl").read_text()) == [
        {
            "prompt": "The movie",
            "text": expected.text,
            "sample": 0,
            "finish_reason": "length",
            "method": "prompt",
            "prefix": "Very positive:",
            "system": None,
            "reference_layout": False,
            "alpha": None,
            "schedule": {"name": "HeadFloor", **vars(HeadFloor())},
            "anchor": False,
            "anchor_alpha": None,
            "model": "distilbert/distilgpt2",
            "dtype": "float32",
            "seed": 3,
            "greedy": False,
            "max_new_tokens": 8,
            "min_new_tokens": None,
            "temperature": None,
            "top_k": 200,
            "top_p": None,
            "job_digest": ANY,
            "format_version": 1,
        }
    ]


def test_a_file_keeps_its_order_fields_and_own_settings(lapa2, distilgpt2, tmp_path):
    records = [
        {"prompt": "The old museum by the river", "id": "007"},
        {"prompt": "It", "prefix": "Very negative:", "alpha": 2},
        {"prompt": "The movie", "text": "mine"},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    code, out, err = lapa2(*POSITIVE, "--input", "in.jsonl", "--greedy", "--batch-size", "2")
    expected = generate(
        *distilgpt2,
        [record["prompt"] for record in records],
        prefix=["Very positive:", "Very negative:", "Very positive:"],
        alpha=[None, 2, None],
        do_sample=False,
        max_new_tokens=8,
    )
    results = lines(out)
    assert code == 0 and "3/3" in err
    assert [(r["prompt"], r["text"]) for r in results] == [(r.prompt, r.text) for r in expected]
    assert (results[0]["id"], results[1]["alpha"], results[2]["input_text"]) == ("007", 2, "mine")


def test_the_recorded_seed_repeats_a_run(lapa2):
    command = [*GENERATE, "--prompt", "A", "--prompt", "B", "--samples", "2"]
    first = lines(lapa2(*command)[1])
    assert [(r["prompt"], r["sample"], r["alpha"]) for r in first] == [
        (prompt, sample, 0) for prompt in "AB" for sample in (0, 1)
    ]
    assert lines(lapa2(*command, "--seed", str(first[0]["seed"]))[1]) == first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--alpha", "nan"], "alpha must be a finite number"),
        (["--max-new-tokens", "2000"], "exceed the model's window of 1024"),
        (["--model", "./no-such-folder"], "model './no-such-folder' was not found"),
        (["--model", "google-t5/t5-small"], "encoder-decoder"),
        (["--prefix", ""], "prefix must be a text that is not empty"),
        (["--system", "Be sad."], "not both"),
        (["--greedy", "--top-k", "5"], "--top-k needs sampling"),
        (["--greedy", "--samples", "2"], "--samples needs sampling"),
        (["--temperature", "0"], "--temperature must be above 0"),
        (["--top-p", "nan"], "--top-p must be above 0"),
        (["--device", "cuda:99"], "device 'cuda:99' is not available"),
        (["--input", "in.jsonl"], "either --prompt or --input"),
        (["--output", "nowhere/out.jsonl"], "folder nowhere does not exist"),
    ],
)
def test_bad_input_gets_one_line(lapa2, arguments, message):
    code, out, err = lapa2(*POSITIVE, "--prompt", "The movie", *arguments)
    assert (code, out, len(err.splitlines())) == (1, "", 1)
    assert err.startswith("error: ") and message in err


def test_a_bad_last_row_is_named_before_anything_is_written(lapa2, tmp_path):
    (tmp_path / "in.jsonl").write_text(f'{{"prompt": "A"}}\n{{"prompt": "{"a " * 1020}"}}\n')
    code, _, err = lapa2(
        *POSITIVE, "--input", "in.jsonl", "--output", "o.jsonl", "--batch-size", "1"
    )
    assert code == 1 and err.startswith("error: in.jsonl, line 2: ")
    assert not (tmp_path / "o.jsonl").exists()
    assert (
        lapa2(*POSITIVE, "--input", "gone.jsonl")[2]
        == "error: gone.jsonl: No such file or directory\n"
    )


def test_an_output_is_replaced_only_on_request(lapa2, tmp_path):
    (tmp_path / "o.jsonl").write_text("precious")
    command = [*POSITIVE, "--prompt", "A", "--output", "o.jsonl"]
    assert "--overwrite" in lapa2(*command)[2]
    assert (tmp_path / "o.jsonl").read_text() == "precious"
    assert lapa2(*command, "--overwrite")[0] == 0
    assert len(lines((tmp_path / "o.jsonl").read_text())) == 1


def test_doctor_shows_the_build_the_backend_and_the_check(lapa2):
    code, out, _ = lapa2("doctor")
    assert code == 0
    assert all(label in out for label in ("C++ by", "CUDA kernel", "backend", "self-check"))


def test_the_package_and_its_help_load_no_torch():
    script = (
        "import sys, lapa2_ext.cli.main; assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    shown = subprocess.check_output([sys.executable, "-m", "lapa2_ext", "--help"], text=True)
    assert "generate" in shown and "doctor" in shown
