"""What the release 864e24c stored under its own formula for rules."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from releases.write_reports_v1 import JOBS, REPORTS

from lapa2_ext import evaluate

DATA = Path(__file__).parents[1] / "data"
STORED = DATA / "reports_v1"


@pytest.fixture(autouse=True)
def files(tmp_path):
    shutil.copytree(DATA / "chats_v1", tmp_path, dirs_exist_ok=True)


def lines_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        if path.suffix == ".csv":
            return [*csv.DictReader(file)]
        return [json.load(file)] if path.suffix == ".json" else [*map(json.loads, file)]


@pytest.mark.parametrize("name", JOBS)
def test_a_job_keeps_its_lines_and_its_new_ones_name_the_new_formula(lapa2, tmp_path, name):
    path, command = tmp_path / name, [*JOBS[name], "--device", "cpu", "--output"]
    kept = b"".join((STORED / name).read_bytes().splitlines(keepends=True)[:-4])
    path.write_bytes(kept + b'{"prompt": "Wh' * (path.suffix != ".csv"))
    assert lapa2(*command, name, "--resume")[0] == lapa2(*command, f"new-{name}")[0] == 0
    new = lines_of(tmp_path / f"new-{name}")[2:]
    assert {line.pop("finish_reason") for line in new} <= {"stop", "length"}
    assert lines_of(path) == lines_of(STORED / name)[:2] + new
    assert ["revision" in str(x["schedule"]) for x in lines_of(path)] == [False] * 2 + [True] * 4

    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    assert (lapa2(*command, name, "--resume")[0], path.read_bytes()) == (0, whole)


def fields_of(value, path=()):
    if isinstance(value, dict):
        return {path}.union(*(fields_of(x, (*path, name)) for name, x in value.items()))
    return fields_of(value[0], (*path, 0)) if isinstance(value, list) and value else {path}


@pytest.mark.parametrize("name", REPORTS)
def test_reports_still_have_all_their_fields(lapa2, tmp_path, name):
    assert lapa2(*REPORTS[name], "--device", "cpu", "--output", name)[0] == 0
    assert fields_of(lines_of(tmp_path / name)) >= fields_of(lines_of(STORED / name))


@pytest.mark.parametrize("name", ["compare.jsonl", "compare.csv"])
def test_a_comparisons_replies_open(name):
    assert (
        evaluate(STORED / name, metrics=["dist"], tokenizer=DATA / "chats_v1/model")["texts"] == 9
    )
