"""The heads and the results with chats that the release 9a7849c stored still open."""

import shutil
from pathlib import Path

import pytest
import torch
from releases.write_chats_v1 import RESULTS, scores_of
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

STORED = Path(__file__).parents[1] / "data" / "chats_v1"


@pytest.fixture(autouse=True)
def files(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("name", RESULTS)
def test_unfinished_results_resume_to_the_same_bytes(lapa2, tmp_path, name):
    whole = (STORED / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: len(whole) * 6 // 10])
    code, _, err = lapa2(*RESULTS[name], "--device", "cpu", "--output", name, "--resume")
    assert code == 0, err
    assert (tmp_path / name).read_bytes() == whole


def test_a_job_that_began_with_heads_asks_for_them(lapa2, tmp_path):
    before = (tmp_path / "heads.jsonl").read_bytes()
    command = [*RESULTS["default.jsonl"], "--boost", "1.5", "--output", "heads.jsonl", "--resume"]
    code, _, err = lapa2(*command)
    assert (code, (tmp_path / "heads.jsonl").read_bytes()) == (1, before) and "--heads" in err


def test_calibrated_heads_keep_their_numbers():
    model, tokenizer = (
        x.from_pretrained(STORED / "model") for x in (AutoModelForCausalLM, AutoTokenizer)
    )
    found = scores_of(model, tokenizer, STORED / "heads.safetensors")
    expected = load_file(STORED / "scores.safetensors")["heads"]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
