"""Runs each benchmark in its quick form, on tiny models. No time or score is checked."""

import runpy
import shutil
import subprocess
import sys

import pytest
from support.docs import ROOT

FOLDER = ROOT / "benchmarks"
JUDGE = "build/reproduce/quick/openai-community--gpt2/topic-judge"
SCRIPTS = {  # each one's arguments and a word of its output; some use an earlier one's files
    **dict.fromkeys(("generation", "chats"), ("--quick", "vs stock")),
    "batching": ("--quick prompts.jsonl", "ms at turn 2"),
    "explaining": ("--quick", "given"),
    "copied_tokens": ("--quick", "Lit by"),
    "local_server": ("--quick traffic", "MB halfway"),
    "memory": ("--quick", "peak MB"),
    "one_chat": ("--quick", "step vs linear"),
    "precisions": ("--quick book.txt", "Of float32"),
    "op": ("--quick", "vs best biased"),
    "options": ("--quick", "shared prefix"),
    "prefill": ("--quick", "time ratio"),
    "serving": ("--quick", "ms on the host"),
    "share": ("--quick", "token 2"),
    "claim": ("--quick prompts.jsonl", "Air-Decoding"),
    "head_floor": ("--quick", "HeadFloor"),
    "rules": (
        "--quick exception examples= passages json time --results rules.json",
        "against the first",
    ),
    "reproduce": ("--quick data --results methods.csv", "NegPrompt"),
    "figure": ("--table methods.csv --output methods.png", "wrote"),
    "summaries": ("--quick articles.jsonl articles.jsonl --results laam.csv", "cut off"),
    "cocon": (f"--quick block data {JUDGE}", "In the last 64"),
    "transformer_xl": ("xl other.txt", "gzip -9"),
}
ELSEWHERE = {"families", "gpu_report"}  # each has tests of its own
ELSEWHERE |= {"ifeval"}  # it needs lm-eval
TRAINED = {"cocon": "block", "transformer_xl": "xl"}


@pytest.fixture(scope="module")
def folder(stand_ins, tmp_path_factory):
    return shutil.copytree(stand_ins, tmp_path_factory.mktemp("benchmarks"), dirs_exist_ok=True)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script(name, folder, lapa2, monkeypatch, capfd):
    monkeypatch.chdir(folder)
    if output := TRAINED.get(name):
        system = name.removeprefix("transformer_")
        assert not lapa2("train", system, "--data", "book.txt", "--output", output, "--steps", "1")[
            0
        ]
    words, expected = SCRIPTS[name]
    command = [str(FOLDER / f"{name}.py"), *words.split()]
    if name in (
        "chats",
        "op",
        "precisions",
    ):  # they start processes, and threads that would outlive the test
        subprocess.run([sys.executable, *command], check=True)
    else:
        monkeypatch.syspath_prepend(FOLDER)
        monkeypatch.setattr(sys, "argv", command)
        runpy.run_path(command[0], run_name="__main__")
    assert expected in capfd.readouterr().out


def test_no_script_is_left_out():
    scripts = {x.stem for x in FOLDER.glob("*.py") if '"__main__"' in x.read_text()}
    assert scripts == {*SCRIPTS, *ELSEWHERE}
