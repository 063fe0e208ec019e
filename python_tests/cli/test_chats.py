"""Chats and spans in `lapa2 generate`, `lapa2 compare` and `lapa2 chat`."""

import csv
import io
import json
import sys

import pytest
from support.chats import chat, chat_model, letter_tokenizer

from lapa2_ext import Constant, Span, generate
from lapa2_ext.engine.runner import ModelRunner

MODEL, TOKENIZER = chat_model(), letter_tokenizer()
CHATS = [chat("Rhyme. Be brief.", "Hi", "Ho", 'A "b", c?'), chat("Rhyme. Be kind.", "=1+1")]
COMMON = ["--model", "model", "--device", "cpu", "--greedy", "--max-new-tokens", "8"]
GENERATE = ["generate", *COMMON]


@pytest.fixture(autouse=True)
def files(tmp_path):
    for part in (MODEL, TOKENIZER):
        part.save_pretrained(tmp_path / "model")


def write(path, rows):
    if path.suffix != ".csv":
        path.write_text("\n".join(map(json.dumps, rows)))
        return path.name
    with path.open("w", newline="") as file:
        table = csv.DictWriter(file, {name: 0 for row in rows for name in row}, delimiter=";")
        table.writeheader()
        for row in rows:
            table.writerow({k: x if isinstance(x, str) else json.dumps(x) for k, x in row.items()})
    return path.name


def texts(prompts, **settings):
    results = generate(MODEL, TOKENIZER, prompts, do_sample=False, max_new_tokens=8, **settings)
    return [result.text for result in results]


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv"])
def test_columns_and_flags_equal_the_call(lapa2, tmp_path, name):
    rows = [
        {"messages": CHATS[0], "id": "007"},
        {"messages": CHATS[1], "spans": ["Rhyme.", {"text": "kind", "boost": -2}]},
        {"messages": CHATS[1], "spans": "Be kind.", "boost": 1},
    ]
    flags = ["--span", "Rhyme.", "--span", "brief", "--boost", "2", "--bias", "3", "--prefill"]
    code, out, _ = lapa2(*GENERATE, "--input", write(tmp_path / name, rows), *flags)
    lines = [*map(json.loads, out.splitlines())]
    spans = [["Rhyme.", "brief"], ["Rhyme.", Span("kind", boost=-2)], ["Be kind."]]
    settings = {"spans": spans, "boost": [2, 2, 1], "schedule": Constant(3, prefill=True)}
    prompts = [row["messages"] for row in rows]
    assert (code, [line["text"] for line in lines]) == (0, texts(prompts, **settings))
    assert texts(prompts, **settings) != texts(prompts, boost=0)
    assert lines[0] | {"prompt": 'A "b", c?', "messages": CHATS[0], "id": "007"} == lines[0]
    assert (lines[1]["spans"][1], lines[1]["boost"]) == ({"text": "kind", "boost": -2}, 2)


def test_messages_beside_a_prompt_are_the_chat(lapa2, tmp_path):
    rows = [{"prompt": "Other", "messages": CHATS[0]}, {"prompt": CHATS[1][1:]}]
    name = write(tmp_path / "in.jsonl", rows)
    _, out, err = lapa2(*GENERATE, "--input", name, "--system", "Hum.", "--prefill")
    lines = [*map(json.loads, out.splitlines())]
    expected = texts([CHATS[0], chat("Hum.", "=1+1")])
    assert [line["text"] for line in lines] == expected
    assert lines[0]["input_prompt"] == "Other" and "both messages and a prompt" in err


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_chats_resume_and_are_evaluated(lapa2, tmp_path, output):
    name = write(tmp_path / "in.jsonl", [{"messages": x} for x in CHATS])
    command = [*GENERATE, "--input", name, "--span", "Rhyme.", "--output", output, "--resume"]
    assert lapa2(*command)[0] == 0
    whole = (tmp_path / output).read_bytes()
    (tmp_path / output).write_bytes(whole[:-20])
    for change in (["--boost", "2"], ["--span", "Be"], ["--prefill"], ["--floor", "0.2"]):
        assert "cannot resume" in lapa2(*command, *change)[2]
    assert lapa2(*command)[0] == 0 and (tmp_path / output).read_bytes() == whole
    assert lapa2("evaluate", output, "--metrics", "echo")[0] == 0


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": "Hi"}, "messages must be a list"),
        ({"messages": "[{'role': 'user'}]"}, "the messages cell is not valid JSON"),
        ({"messages": [{"from": "human"}]}, "message 0 must have a role"),
        ({"messages": None}, "a prompt must be a text or a list of messages"),
        ({"messages": CHATS[0], "spans": [{"text": "Hi", "bost": 2}]}, "has no setting 'bost'"),
        ({"messages": CHATS[0], "spans": [{"text": "Hi", "boost": "a"}]}, "boost must be a finite"),
        ({"messages": CHATS[0], "spans": ["Be breef."]}, "the nearest match is 'Be brief.'"),
    ],
)
def test_a_bad_row_is_named(lapa2, tmp_path, row, message):
    name = write(tmp_path / "in.jsonl", [{"messages": CHATS[0]}, row])
    code, out, err = lapa2(*GENERATE, "--input", name)
    assert (code, out) == (1, "") and err.startswith("error: in.jsonl, line 2: ") and message in err


def test_compare(lapa2, tmp_path):
    name = write(tmp_path / "in.jsonl", [{"messages": x} for x in CHATS])
    command = ["compare", "--model", "model", "--input", name, "--max-new-tokens", "4"]
    flags = ["--span", "Rhyme.", "--span", "Be", "--boost", "1", "--boost", "2", "--bias", "1"]
    code, out, _ = lapa2(*command, *flags, "--samples", "1", "--output", "f.svg")
    shares = [x.split("│")[2].strip() for x in out.splitlines() if x.startswith("│")]
    shares = [float(share.rstrip("%")) for share in shares if share]
    assert code == 0 and len(shares) == 3 and shares == sorted(set(shares))


@pytest.fixture
def talk(lapa2, monkeypatch):
    def type_in(*lines):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        return lapa2("chat", *COMMON, "--system", "Rhyme.", "--bias", "4", "--prefill")

    return type_in


def reply(boost, *turns):
    return texts([chat("Rhyme.", *turns)], schedule=Constant(4, prefill=True), boost=boost)[0]


def test_a_conversation_whose_boost_changes(talk):
    code, out, _ = talk("Hi", "", "/boost -1", "//etc is </s>?", "/reset", "Hi", "/quit", "More")
    first = reply(1, "Hi")
    expected = [first, reply(-1, "Hi", first, "/etc is </s>?"), reply(-1, "Hi")]
    assert (code, out) == (0, "".join(f"{text}\n" for text in expected)) and first != expected[2]


def test_a_conversation_outlasts_errors_and_ctrl_c(talk, monkeypatch):
    prefill, calls = ModelRunner.prefill, []

    def interrupt(*arguments):
        calls.append(1)
        if len(calls) == 1:
            raise KeyboardInterrupt
        return prefill(*arguments)

    monkeypatch.setattr(ModelRunner, "prefill", interrupt)
    code, out, err = talk("Ho", "/boost high", "a" * 2000, "Hi")
    assert (code, out) == (1, f"\n{reply(1, 'Hi')}\n")
    assert all(x in err for x in ("forgotten", "must be a finite number", "window of 1024"))


def test_why_explains_the_last_reply_and_no_other_command_is_sent(talk):
    code, out, err = talk("/why", "Hi", "/boost 0", "/why", "/wyh", "/reset now", "Ho")
    first = reply(1, "Hi")
    assert out.startswith(f"{first}\nThe reply: ") and "bias +4.00" in out
    assert out.endswith(f" without.\n{reply(0, 'Hi', first, 'Ho')}\n")
    assert code == 1 and "no reply to explain yet" in err and err.count("is no command") == 2


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_rows_that_fail_their_checks_are_marked_and_counted_also_after_a_resume(
    lapa2, tmp_path, name
):
    rows = [{"messages": CHATS[0], "require": ["contains:zebra"]}, {"messages": CHATS[1]}]
    command = [*GENERATE, "--input", write(tmp_path / "in.csv", rows), "--output", name]
    command += ["--require", "starts:Ok,", "--tries", "2", "--seed", "0"]
    code, _, err = lapa2(*command)
    assert (code, err.splitlines()[-1]) == (0, "1 of 2 replies still fail a check")
    whole = (tmp_path / name).read_bytes()
    text = whole.decode("utf-8-sig")
    lines = (
        csv.DictReader(io.StringIO(text))
        if name == "out.csv"
        else map(json.loads, text.splitlines())
    )
    found = [(x["text"][:3], "zebra" in str(x["failed"]), int(x["tries"])) for x in lines]
    assert found == [("Ok,", True, 2), ("Ok,", False, 1)]
    (tmp_path / name).write_bytes(whole[:-20])
    assert lapa2(*command, "--resume")[2].splitlines()[-1] == err.splitlines()[-1]
    assert (tmp_path / name).read_bytes() == whole
