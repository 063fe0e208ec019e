"""A row's own settings, in `lapa2 generate` and `lapa2 compare`."""

import csv
import json

import pytest
from support.chats import NAMES, chat, letter_tokenizer, turns
from support.models import tiny

from lapa2_ext import Constant, HeadFloor, Span, generate
from lapa2_ext.engine.engine import Engine

MODEL = tiny("llama", vocab_size=len(NAMES), max_position_embeddings=2048)
TOKENIZER, CHAT = letter_tokenizer(), chat("Be brief.", "Why?", "So.", "How?")
COMMON = ["--model", "model", "--device", "cpu", "--max-new-tokens", "12"]
GENERATE = ["generate", *COMMON, "--greedy", "--input"]
CONSTANT = {"name": "Constant", "value": 4, "prefill": True}
AS_JSON = [
    {"schedule": CONSTANT},
    {"spans": [{"text": "brief", "schedule": CONSTANT}, {"positions": [1, 3], "boost": 3}]},
    {"schedule": "HeadFloor", "boost": 2},
    {},
]
IN_PYTHON = [
    {"schedule": Constant(4, prefill=True)},
    {"spans": [Span("brief", Constant(4, prefill=True)), Span(positions=(1, 3), boost=3)]},
    {"schedule": HeadFloor(), "boost": 2},
    {},
]


def reply(**settings):
    return generate(MODEL, TOKENIZER, CHAT, do_sample=False, max_new_tokens=12, **settings)[0].text


def texts_in(lines):
    return [json.loads(line)["text"] for line in lines.splitlines()]


@pytest.fixture(autouse=True)
def files(tmp_path):
    for part in (MODEL, TOKENIZER):
        part.save_pretrained(tmp_path / "model")
    rows = [{"messages": CHAT, **own} for own in AS_JSON]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with (tmp_path / "in.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, ["messages", "spans", "schedule", "boost"])
        table.writeheader()
        for row in rows:
            table.writerow({x: y if isinstance(y, str) else json.dumps(y) for x, y in row.items()})


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv"])
def test_spans_and_schedules_are_written_alike_in_a_file_and_in_python(lapa2, name):
    expected = [reply(**own) for own in IN_PYTHON]
    assert len({*expected}) > 2
    assert texts_in(lapa2(*GENERATE, name)[1]) == expected == [reply(**own) for own in AS_JSON]


def test_a_rows_own_schedule_is_not_taken_for_the_jobs(lapa2, tmp_path):
    command = [*GENERATE, "in.jsonl", "--output", "out.jsonl", "--resume"]
    assert lapa2(*command)[0] == 0
    whole = (tmp_path / "out.jsonl").read_text()
    (tmp_path / "out.jsonl").write_text(whole.splitlines(keepends=True)[0])
    assert lapa2(*command)[0] == 0 and (tmp_path / "out.jsonl").read_text() == whole
    assert texts_in(lapa2(*GENERATE, "out.jsonl")[1]) == texts_in(whole)


def test_a_rows_banned_texts_join_those_of_the_flag(lapa2, tmp_path):
    first = reply().strip()[0]
    second = reply(never=first).strip()[0]
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": CHAT, "never": [second]}))
    (text,) = texts_in(lapa2(*GENERATE, "in.jsonl", "--never", first)[1])
    assert text == reply(never=[first, second]) and not {first, second} & {*text}


def test_compare_runs_each_row_as_generate_would(lapa2, monkeypatch):
    runs, run_all = [], Engine.run_all
    monkeypatch.setattr(Engine, "run_all", lambda *x: runs.append(run_all(*x)) or runs[-1])
    lapa2("compare", *COMMON, "--input", "in.jsonl", "--check", "json", "--alpha", "3")
    plain, _, tried = ([result.text for result in run] for run in runs)
    assert plain == [reply(boost=0)] * 4
    assert tried == texts_in(lapa2(*GENERATE, "in.jsonl", "--alpha", "3")[1])


@pytest.mark.parametrize("name", ["own.jsonl", "own.csv"])
def test_a_rows_tools_and_documents_reach_the_template(lapa2, tmp_path, name):
    data = {
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "documents": [{"text": "Z"}],
    }
    tokenizer = letter_tokenizer(turns("{{ system }}{{ tools }}{{ documents }}"))
    tokenizer.save_pretrained(tmp_path / "model")
    rows = [{"messages": CHAT, **data}, {"messages": CHAT, "tools": "A hammer", "documents": ""}]
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with (tmp_path / "own.csv").open("w", newline="") as file:
        cells = ([y if isinstance(y, str) else json.dumps(y) for y in x.values()] for x in rows)
        csv.writer(file).writerows([["messages", "Tools", "documents"], *cells])
    options = {"do_sample": False, "max_new_tokens": 12}
    wanted = [generate(MODEL, tokenizer, CHAT, **options, **x)[0].text for x in (data, {})]
    assert texts_in(lapa2(*GENERATE, name)[1]) == wanted != wanted[::-1]
