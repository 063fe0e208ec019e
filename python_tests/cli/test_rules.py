"""`lapa2 calibrate`, `--heads` and `--guidance`."""

import json
import os
import signal

import pytest
import torch
from safetensors.torch import load_file
from support.chats import NAMES, chat, letter_tokenizer
from support.models import tiny
from support.rules import random_heads

import lapa2_ext
from lapa2_ext import generate
from lapa2_ext.calibration import examples
from lapa2_ext.calibration.learner import HeadLearner

MODEL = tiny("llama", vocab_size=len(NAMES), max_position_embeddings=2048)
TOKENIZER, CPU = letter_tokenizer(), ["--model", "model", "--device", "cpu"]
CALIBRATE = ["calibrate", *CPU, "--dtype", "float32", "--steps", "8"]
RULE, QUESTIONS = 'End with "Bye."', ["Why do cats purr?", "Why do dogs bark?"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    for part in (MODEL, TOKENIZER):
        part.save_pretrained(tmp_path / "model")
    rows = (json.dumps({"messages": chat(RULE, question)}) for question in QUESTIONS)
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    monkeypatch.setitem(examples.MATERIAL, "questions", examples.MATERIAL["questions"][:4])


def test_a_stopped_calibration_resumes_to_the_same_heads(lapa2, tmp_path, at_step_6):
    assert lapa2(*CALIBRATE, "--output", "whole")[0] == 0
    at_step_6(lambda: os.kill(os.getpid(), signal.SIGINT))
    assert lapa2(*CALIBRATE, "--output", "parts")[0] != 0 and not (tmp_path / "parts").exists()
    code, _, err = lapa2(*CALIBRATE, "--output", "parts")
    assert code == 0 and "step 6 of 8" in err and not [*tmp_path.glob("*.checkpoint")]
    whole, parts = (load_file(tmp_path / name)["weights"] for name in ("whole", "parts"))
    assert whole.equal(parts) and whole.abs().max() > 0.1
    assert "exists" in lapa2(*CALIBRATE, "--output", "parts")[2]


def test_calibration_learns_under_the_bias_that_generation_applies(tmp_path):
    learner, messages = HeadLearner(MODEL, TOKENIZER), [chat("A", "B", "C", "D"), chat("EF", "G")]
    weights = random_heads(MODEL, tmp_path / "heads")
    heads = type(learner.heads())(learner.heads().origin, weights)
    found = lapa2_ext.score(MODEL, TOKENIZER, messages, ["abc", "de"], heads=tmp_path / "heads")
    log_p = learner._log_p(messages, [x.token_ids for x in found], heads)
    taught = log_p[range(5), found[0].token_ids + found[1].token_ids]
    expected = torch.tensor(found[0].token_logprobs + found[1].token_logprobs)
    torch.testing.assert_close(taught, expected, atol=1e-4, rtol=0)


def test_training_examples_are_made_of_any_answer():
    answers = {"A?": "{x} {0}", "B?": "...", "C?": "\n\n1.\n", "D?": "Yes, it is. Or not! Why?"}
    drawn = [x for group in examples.Teacher(answers, 0).groups(300) for x in group]
    assert all(x.reply and x.messages[-1]["role"] == "user" for x in drawn)
    shouted = [x.reply for x in drawn if x.messages[0]["content"] == "Use capital letters only."]
    assert shouted and all(reply == reply.upper() for reply in shouted)


def test_a_model_with_no_chat_template_is_refused(lapa2, tmp_path):
    (tmp_path / "model/chat_template.jinja").unlink()
    code, _, err = lapa2(*CALIBRATE)
    assert code == 1 and "no chat template" in err


def test_flags_equal_the_call_and_must_agree_to_resume(lapa2, tmp_path):
    random_heads(MODEL, tmp_path / "heads")
    command = ["generate", *CPU, "--input", "in.jsonl", "--greedy", "--max-new-tokens", "8"]
    command += ["--output", "out.jsonl", "--resume"]
    flags = ["--heads", "heads", "--guidance", "2"]
    assert lapa2(*command, *flags)[0] == 0
    whole, chats = (tmp_path / "out.jsonl").read_text(), [chat(RULE, x) for x in QUESTIONS]
    options = {"do_sample": False, "max_new_tokens": 8}
    expected = generate(MODEL, TOKENIZER, chats, heads=tmp_path / "heads", guidance=2, **options)
    assert [json.loads(x)["text"] for x in whole.splitlines()] == [x.text for x in expected]
    (tmp_path / "out.jsonl").write_text(whole[:-9])
    for part in (flags[:2], flags[2:]):
        assert "cannot resume" in lapa2(*command, *part)[2]
    assert lapa2(*command, *flags)[0] == 0 and (tmp_path / "out.jsonl").read_text() == whole
