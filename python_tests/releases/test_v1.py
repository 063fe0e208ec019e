"""What the release 7bcfdeb stored still opens, and its explicit settings keep their numbers."""

import shutil
from pathlib import Path

import pytest
import torch
from releases.write_v1 import RESULTS, SETTINGS, TRAININGS, scores_of
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from lapa2_ext import LengthAware, Method, evaluate

V1 = Path(__file__).parents[1] / "data" / "v1"


@pytest.fixture(autouse=True)
def files(tmp_path):
    shutil.copytree(V1, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("part", [0.3, 0.7])
@pytest.mark.parametrize("name", RESULTS)
def test_unfinished_results_resume_to_the_same_bytes(lapa2, tmp_path, name, part):
    """This also opens the soft prefixes, the CoCon block and the summariser."""
    whole = (V1 / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(part * len(whole))])
    code, _, err = lapa2(*RESULTS[name], "--device", "cpu", "--output", name, "--resume")
    assert code == 0, err
    if part > 0.5:  # before that, a file may hold no whole line that records a schedule
        assert (tmp_path / name).read_bytes() == whole
    ours, theirs = (evaluate(x, metrics=["dist"], tokenizer="model") for x in (name, V1 / name))
    assert ours["texts"] == theirs["texts"] > 0


@pytest.mark.parametrize("name", TRAININGS)
def test_an_unfinished_training_resumes(lapa2, tmp_path, name):
    code, _, err = lapa2(*TRAININGS[name], "--device", "cpu", "--output", f"unfinished-{name}")
    assert code == 0 and "step 2 of 4" in err
    inner = "model.safetensors" if name == "xl" else ""
    resumed, whole = (load_file(tmp_path / x / inner) for x in (f"unfinished-{name}", name))
    torch.testing.assert_close(resumed, whole, atol=2e-3, rtol=0)


def test_a_transformer_xl_opens(lapa2):
    assert lapa2("xl", "score", "xl", "numbers.txt")[0] == 0


@pytest.mark.parametrize("name", SETTINGS)
def test_explicit_settings_keep_their_numbers(name):
    model, tokenizer = (
        x.from_pretrained(V1 / "model") for x in (AutoModelForCausalLM, AutoTokenizer)
    )
    expected = load_file(V1 / "scores.safetensors")[name]
    torch.testing.assert_close(
        scores_of(model, tokenizer, SETTINGS[name]), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["default.jsonl", "default.csv"])
def test_results_resume_under_their_schedule_whatever_the_default(
    lapa2, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(Method, "default_schedule", LengthAware())
    whole = (V1 / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(0.7 * len(whole))])
    assert lapa2(*RESULTS[name], "--device", "cpu", "--output", name, "--resume")[0] == 0
    assert (tmp_path / name).read_bytes() == whole


def test_an_unknown_schedule_is_not_resumed(lapa2, tmp_path):
    text = (V1 / "default.jsonl").read_text().replace("HeadFloor", "Future")[:-9]
    (tmp_path / "o").write_text(text)
    code, _, err = lapa2(*RESULTS["default.jsonl"], "--output", "o", "--resume")
    assert (code, (tmp_path / "o").read_text()) == (1, text) and "does not know the schedule" in err
