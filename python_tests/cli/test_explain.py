"""`lapa2 explain`."""

import io
import json
import os
import sys

import pytest
from support.chats import chat, chat_model, letter_tokenizer

from lapa2_ext import explain

MODEL, TOKENIZER, CHAT = chat_model(), letter_tokenizer(), chat("Ab. Cd.", "ef", "gh", "ij")
MODEL.name_or_path = "model"
COMMAND = ["explain", "--model", "model", "--device", "cpu", "--max-new-tokens", "5"]
FILES = {
    "one row": json.dumps({"messages": CHAT}),
    "the first row": f'{json.dumps({"messages": CHAT})}\n{{"prompt": "a"}}',
    "a message a line": "\n".join(map(json.dumps, CHAT)),
    "a list of messages": json.dumps(CHAT, indent=1),
    "a request's body": json.dumps({"model": "any", "messages": CHAT}, indent=1),
}


@pytest.fixture(autouse=True)
def model(tmp_path):
    for part in (MODEL, TOKENIZER):
        part.save_pretrained(tmp_path / "model")


@pytest.mark.parametrize("file", FILES)
def test_it_equals_the_call(lapa2, tmp_path, file):
    (tmp_path / "chat.jsonl").write_text(FILES[file])
    command = [*COMMAND, "--input", "chat.jsonl", "--boost", "2", "--output", "why.html"]
    code, out, err = lapa2(*command)
    assert (code, out) == (0, f"{explain(MODEL, TOKENIZER, CHAT, boost=2, max_new_tokens=5)}\n")
    assert "explaining" in err and "Cd." in (tmp_path / "why.html").read_text()
    assert "--overwrite" in lapa2(*command)[2]


def test_it_prints_utf8_in_any_locale(lapa2, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert lapa2(*COMMAND, "--system", "Ab.", "--prompt", "cd", "--check", "json")[0] == 0
    out.flush()
    assert "\u201cjson\u201d" in out.buffer.getvalue().decode()


def test_a_chat_may_come_through_a_pipe(lapa2, monkeypatch):
    reader, writer = os.pipe()
    os.write(writer, FILES["a message a line"].encode())
    os.close(writer)
    with os.fdopen(reader) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        out = lapa2(*COMMAND, "--input", "-")[1]
    assert out == f"{explain(MODEL, TOKENIZER, CHAT, max_new_tokens=5)}\n"


def test_a_broken_message_is_named(lapa2, tmp_path):
    (tmp_path / "chat.jsonl").write_text(FILES["a message a line"][:-3])
    assert "chat.jsonl, line 4: " in lapa2(*COMMAND, "--input", "chat.jsonl")[2]


def test_a_row_may_bring_its_reply(lapa2, tmp_path):
    (tmp_path / "in.csv").write_text("prompt,Reply\na,first\nb,second\n")
    command = [*COMMAND, "--input", "in.csv", "--system", "Cd.", "--row"]
    assert lapa2(*command, "2")[1].startswith("The reply: second\n")
    assert "there is no row 3" in lapa2(*command, "3")[2]


def test_checks_come_from_the_flag_and_from_the_row(lapa2, tmp_path):
    (tmp_path / "in.csv").write_text("prompt,reply,checks\na,one two,words<2\n")
    out = lapa2(*COMMAND, "--input", "in.csv", "--system", "Say one.", "--check", "contains:one")[1]
    assert "fails 1 of 2 checks" in out and "Broken: words<2" in out and "Kept: Say one." in out


@pytest.mark.parametrize("name", ["replies.csv", "replies.jsonl"])
def test_a_row_of_a_comparison_is_explained_with_its_drift_and_its_reply(lapa2, name):
    compare = ["compare", *COMMAND[1:], "--system", "Cd.", "--prompt", "ef", "--check", "words>9"]
    assert not lapa2(*compare, "--drift", "--boost", "2", "--output", name)[0]
    out = lapa2(*COMMAND, "--input", name, "--row", "3", "--system", "Cd.")[1]
    assert out.startswith("The reply: ") and "Why does bread go stale?" in out and "Cd." in out
