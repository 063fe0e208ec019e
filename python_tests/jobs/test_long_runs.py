import csv
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from support.models import number_tokenizer, tiny

from lapa2_ext.engine.runner import ModelRunner
from lapa2_ext.evaluation.texts import read_texts
from lapa2_ext.records.writer import Writer

JOB = ["generate", "--model", "model", "--input", "in.csv", "--prefix", "5 6", "--samples", "3"]
JOB += ["--max-new-tokens", "6", "--batch-size", "2", "--device", "cpu"]
SEEDED = [*JOB, "--seed", "1"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]


def write_input(folder, rows):
    lines = [f"{i:03};{10 + i % 80}{' 9' * (i % 3)};{'0,5' * (i % 2)}" for i in range(rows)]
    (folder / "in.csv").write_text("\n".join(["ID;Prompt;Alpha", *lines]))


@pytest.fixture(autouse=True)
def files(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "model")
    number_tokenizer().save_pretrained(tmp_path / "model")
    write_input(tmp_path, 7)


def whole(lapa2, tmp_path, name="whole.jsonl"):
    assert lapa2(*SEEDED, "--output", name)[0] == 0
    return (tmp_path / name).read_bytes()


def test_a_table_in_and_a_table_out(lapa2, tmp_path):
    lines = [json.loads(line) for line in whole(lapa2, tmp_path).splitlines()]
    assert [(x["ID"], x["alpha"]) for x in lines[2:4]] == [("000", None), ("001", 0.5)]
    assert len({line["text"] for line in lines}) == 21
    table = csv.DictReader(whole(lapa2, tmp_path, "o.csv").decode("utf-8-sig").splitlines())
    assert [(x["ID"], x["text"]) for x in table] == [(x["ID"], x["text"]) for x in lines]
    ours, theirs = (read_texts(tmp_path / name, None, None) for name in ("o.csv", "whole.jsonl"))
    assert [vars(x) | {"place": ""} for x in ours] == [vars(x) | {"place": ""} for x in theirs]


@pytest.mark.parametrize(
    ("row", "message"),
    [("Total;;1", "the prompt is empty"), ("7;10;high", "alpha must be a finite number")],
)
def test_a_bad_row_is_named_before_a_model_loads(lapa2, tmp_path, row, message):
    (tmp_path / "in.csv").write_text(f"id;prompt;alpha\n1;10;\n{row}")
    assert lapa2(*JOB, "--model", "./absent")[2].startswith(f"error: in.csv, line 3: {message}")


def test_standard_input(lapa2, tmp_path, monkeypatch):
    expected = whole(lapa2, tmp_path)
    reader, writer = os.pipe()
    os.write(writer, (tmp_path / "in.csv").read_bytes())
    os.close(writer)
    with os.fdopen(reader) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert lapa2(*SEEDED, "--input", "-")[1].encode() == expected


@pytest.mark.parametrize("name", ["o.jsonl", "o.csv"])
def test_a_full_disk_and_another_batch_size_change_nothing(lapa2, tmp_path, name):
    expected = whole(lapa2, tmp_path, f"whole-{name}")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(expected) // 2, limits[1]))
    try:
        code, _, err = lapa2(*SEEDED, "--output", name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 1 and "--resume goes on" in err
    assert "pass --resume" in lapa2(*SEEDED, "--output", name)[2]
    for _ in range(2):  # the second finds nothing left to do
        assert lapa2(*JOB, "--output", name, "--resume", "--batch-size", "3")[0] == 0
        assert (tmp_path / name).read_bytes() == expected


@pytest.fixture
def interrupted(lapa2, tmp_path, monkeypatch):
    """Ctrl-C in the second batch."""
    write, step, written = Writer.write, ModelRunner.step, []

    def interrupt(*arguments):
        if written == [1]:
            written.append("stopped")
            raise KeyboardInterrupt  # a real SIGINT is ignored in a background job
        return step(*arguments)

    monkeypatch.setattr(Writer, "write", lambda *x: written.append(1) or write(*x))
    monkeypatch.setattr(ModelRunner, "step", interrupt)
    code, _, err = lapa2(*SEEDED, "--output", "o")
    assert code != 0 and "--resume goes on" in err
    return (tmp_path / "o").read_bytes()


def test_resuming_after_ctrl_c(lapa2, tmp_path, interrupted):
    assert len(interrupted.splitlines()) == 6
    assert lapa2(*SEEDED, "--output", "o", "--resume")[0] == 0
    assert (tmp_path / "o").read_bytes() == whole(lapa2, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--seed", "2"], "has the seed 1, where this job has 2"),
        (["--top-k", "3"], "top_k"),
        (["--no-echo-guard"], "schedule"),
        (["--samples", "2"], "--samples"),
        (["--overwrite"], "cannot go with --overwrite"),
        (lambda folder: write_input(folder, 8), "the input"),
        (lambda folder: tiny("llama", seed=1).save_pretrained(folder / "model"), "the model"),
    ],
)
def test_another_job_does_not_resume(lapa2, tmp_path, interrupted, change, message):
    flags = change(tmp_path) if callable(change) else change
    code, _, err = lapa2(*JOB, "--output", "o", "--resume", *(flags or ()))
    assert code == 1 and message in err
    assert (tmp_path / "o").read_bytes() == interrupted


@pytest.mark.parametrize("fits", [0, 1, 4])
def test_a_batch_that_does_not_fit_is_halved(lapa2, tmp_path, monkeypatch, fits):
    expected, decode = whole(lapa2, tmp_path), ModelRunner.decode

    def cramped(runner, batches):
        if sum(map(len, batches)) > fits:
            torch.empty(2**60, dtype=torch.uint8)
        return decode(runner, batches)

    monkeypatch.setattr(ModelRunner, "decode", cramped)
    code, out, err = lapa2(*SEEDED)
    assert "out of memory; going on with 3 texts" in err
    assert (code, out.encode()) == ((0, expected) if fits else (1, b""))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(*arguments):
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    subprocess.run([*TORCHRUN, *place, "-m", "lapa2_ext", *arguments], check=True, timeout=300)


def test_two_processes_equal_one_also_after_a_kill(lapa2, tmp_path):
    write_input(tmp_path, 101)
    expected, output = whole(lapa2, tmp_path), tmp_path / "o"
    team = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, "-m", "lapa2_ext", *SEEDED, "--batch-size", "1", "--output", "o"]
    leader, worker = (
        subprocess.Popen(command, env={**os.environ, **team, "RANK": rank, "OMP_NUM_THREADS": "1"})
        for rank in "01"
    )
    while leader.poll() is None and not (output.exists() and output.stat().st_size):
        time.sleep(0.005)
    worker.kill()
    assert (leader.wait(300), worker.wait()) == (1, -signal.SIGKILL)
    assert 0 < output.stat().st_size < len(expected)
    torchrun(*JOB, "--output", "o", "--resume")
    assert output.read_bytes() == expected


def test_two_processes_train_what_one_does(lapa2, tmp_path):
    rows = [f"{10 + i} {11 + i} {9 + 2 * i},{i % 2}" for i in range(30)]
    (tmp_path / "data.csv").write_text("\n".join(["Review,Stars", *rows]))
    command = ["train", "prefix", "--model", "model", "--data", "data.csv", "--device", "cpu"]
    command += ["--text-column", "review", "--label-column", "stars"]
    command += ["--steps", "4", "--batch-size", "5"]
    assert lapa2(*command, "--output", "one")[0] == 0
    torchrun(*command, "--output", "two")
    torch.testing.assert_close(load_file("two"), load_file("one"), atol=1e-4, rtol=0)
