import csv
import json
import random
import re
import signal

import pytest
import torch
from safetensors.torch import load_file
from support.summarizers import document, tiny_summarizer
from transformers import AutoModelForSeq2SeqLM

from lapa2_ext.training import loop

TRAIN = ["train", "summarizer", "--model", "t5", "--data", "data.csv", "--device", "cpu"]
TRAIN += ["--no-mixed-precision", "--learning-rate", "0.01", "--lbd-steps", "6", "--steps", "6"]
SUMMARIZE = ["summarize", "--model", "t5", "--device", "cpu", "--exact"]


@pytest.fixture(autouse=True)
def files(tmp_path):
    for family in ("t5", "bart"):
        for part in tiny_summarizer(family, trained=False):
            part.save_pretrained(tmp_path / family)
    articles = [document(random.Random(seed), 6) for seed in range(40)]
    with (tmp_path / "data.csv").open("w") as file:
        rows = [[x, x.partition(".")[0] + ".", "4.0" * (i % 2)] for i, x in enumerate(articles)]
        csv.writer(file).writerows([["Article", "Highlights", "Length"], *rows])


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_from_training_to_figures(lapa2, tmp_path, family):
    code, _, err = lapa2(*TRAIN, "--model", family, "--output", "out")
    first, *_, last = map(float, re.findall(r"held-out loss ([\d.]+)", err))
    assert code == 0 and last < first
    assert {path.name for path in tmp_path.iterdir()} == {"data.csv", "t5", "bart", "out"}
    assert AutoModelForSeq2SeqLM.from_pretrained("out").config.laam["format_version"] == 1

    command = ["summarize", "--model", "out", "--input", "data.csv", "--length", "7"]
    assert "will not hold" not in lapa2(*command)[2]
    assert "will not hold" in lapa2(*command, "--model", family)[2]
    assert lapa2(*command, "--exact", "--output", "o.csv")[0] == 0
    rows = [*csv.DictReader((tmp_path / "o.csv").read_text("utf-8-sig").splitlines())]
    assert [len(row["text"].split()) for row in rows] == [7, 4] * 20
    figures = json.loads(lapa2("evaluate", "o.csv", "--json")[1])
    assert figures["length_error"] == 0 and "rougeL" in figures and "accuracy" not in figures


@pytest.mark.parametrize("stop", [3, 9])
def test_training_resumes_in_either_stage(lapa2, monkeypatch, stop):
    lapa2(*TRAIN, "--output", "whole")
    batch, calls = loop._batch, []

    def interrupt(*arguments):
        calls.append(1)
        if len(calls) == stop:
            signal.raise_signal(signal.SIGINT)
        return batch(*arguments)

    monkeypatch.setattr(loop, "_batch", interrupt)
    assert lapa2(*TRAIN, "--output", "parts")[0] != 0
    assert "differs in seed" in lapa2(*TRAIN, "--output", "parts", "--seed", "1")[2]
    assert lapa2(*TRAIN, "--output", "parts")[0] == 0 and len(calls) == 12
    whole, parts = (load_file(f"{name}/model.safetensors") for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)
    assert "--overwrite" in lapa2(*TRAIN, "--output", "parts")[2]


def test_summaries_resume(lapa2, tmp_path):
    command = [*SUMMARIZE, "--input", "data.csv", "--output", "o", "--resume", "--length"]
    lapa2(*command, "5")
    whole = (tmp_path / "o").read_bytes()
    (tmp_path / "o").write_bytes(whole[:1000])
    assert "cannot resume" in lapa2(*command, "6")[2]
    assert "has the beams 1, where this job has 2" in lapa2(*command, "5", "--beams", "2")[2]
    assert lapa2(*command, "5", "--batch-size", "7")[0] == 0
    assert (tmp_path / "o").read_bytes() == whole


def test_plain_text_is_one_document(lapa2, tmp_path):
    lines = ["Article", *(document(random.Random(seed), 3) for seed in range(9))]
    (tmp_path / "book.txt").write_text("\r\n".join(lines), "utf-16")
    code, out, err = lapa2(*SUMMARIZE, "--input", "book.txt", "--length", "5")
    assert code == 0 and "longer than the model's window" in err
    assert json.loads(out)["long_input"] == "select"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"article": "A."}, "line 1: give --length"),
        ({"article": "A.", "length": "1,000"}, "line 1: the length must be a whole number"),
        ({"article": " ", "length": 5}, "line 1: the article must be a text"),
        ({"story": "A."}, "line 1: there is no 'article'"),
    ],
)
def test_a_bad_row_is_named_before_a_model_loads(lapa2, tmp_path, row, message):
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    code, _, err = lapa2(*SUMMARIZE, "--model", "./absent", "--input", "in.jsonl")
    assert (code, len(err.splitlines())) == (1, 1) and message in err


def test_resume_does_not_take_a_document_for_a_half_written_result(lapa2, tmp_path):
    (path := tmp_path / "in.jsonl").write_text('{"text": "Word1."}')
    command = [*SUMMARIZE, "--input", path.name, "--output", path.name, "--length", "5", "--resume"]
    assert lapa2(*command)[0] == 1 and path.read_text() == '{"text": "Word1."}'
