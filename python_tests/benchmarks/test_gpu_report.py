"""The GPU report gets one short visit, so it is rehearsed here with stages that fail and hang."""

import contextlib
import json
import runpy
import sys
import time
from pathlib import Path

import psutil
import pytest

REPORT = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "gpu_report.py")
TABLE = "print('shape\\tus'); print('1x2\\t3.5');"
DEAF = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN);"


def stage(name, code, seconds=60):
    return REPORT["Stage"](name, [sys.executable, "-c", code], seconds)


@pytest.fixture
def rehearse(tmp_path):
    def run(*plan, seconds=600):
        passed = REPORT["run_stages"](plan, {}, tmp_path / "out.json", time.monotonic() + seconds)
        stages = json.loads((tmp_path / "out.json").read_text())["stages"]
        return passed, stages, [result["outcome"] for result in stages.values()]

    return run


def test_stages_that_fail_crash_or_hang_keep_their_rows(rehearse):
    passed, stages, outcomes = rehearse(
        stage("fails", TABLE + "raise ValueError('wrong result')"),
        stage("crashes", TABLE + "import os; os.write(1, b'\\xff'); os.abort()"),
        stage("hangs", TABLE + DEAF + "import time; time.sleep(600)", seconds=3),
        REPORT["Stage"]("missing", ["no-such-program"], 5),
        stage("passes", TABLE),
    )
    assert (passed, outcomes) == (False, ["failed", "failed", "out of time", "failed", "passed"])
    for name in stages.keys() - {"missing"}:
        assert stages[name]["rows"] == [{"shape": "1x2", "us": 3.5}]
    assert "ValueError: wrong result" in stages["fails"]["log"]


def test_a_result_is_on_disk_before_the_next_stage_starts(rehearse, tmp_path):
    reads = f"assert '3.5' in open({str(tmp_path / 'out.json')!r}).read()"
    assert rehearse(stage("first", TABLE), stage("second", reads))[0]


def test_the_deadline_stops_a_stage_with_its_children_and_starts_no_other(rehearse):
    child = "import subprocess as s; p = s.Popen(['sleep', '600']); print(p.pid); p.wait()"
    _, stages, outcomes = rehearse(stage("hangs", child), stage("late", TABLE), seconds=3)
    assert outcomes == ["out of time", "not run"]
    with contextlib.suppress(psutil.NoSuchProcess):
        sleeper, patience = psutil.Process(int(stages["hangs"]["log"][0])), time.monotonic() + 60
        while sleeper.status() != psutil.STATUS_ZOMBIE:  # it dies when it is next scheduled
            assert time.monotonic() < patience
            time.sleep(0.05)


def test_nothing_runs_after_a_failed_build(rehearse):
    assert rehearse(stage("build", "exit(1)"), stage("op", TABLE))[2] == ["failed", "not run"]


@pytest.mark.parametrize("run", REPORT["RUNS"]["cuda"])
def test_a_run_fits_in_nine_minutes_though_every_stage_takes_its_limit(run):
    plan = REPORT["stages"](run, "cuda", False, Path("build"))
    assert (
        sum(x.seconds for x in plan) <= REPORT["GPU_SECONDS"] <= 540 - 2 * REPORT["GRACE_SECONDS"]
    )


@pytest.mark.parametrize("device", REPORT["RUNS"])
def test_every_script_of_a_run_exists(device):
    plans = (REPORT["stages"](x, device, False, Path("build")) for x in REPORT["RUNS"][device])
    words = {str(word) for plan in plans for stage in plan for word in stage.command}
    paths = [x for x in words if x.endswith(".py") or x.startswith("python_tests")]
    assert len(paths) > 5 and all((REPORT["ROOT"] / x).exists() for x in paths)


def test_the_first_run_asks_for_right_numbers_and_then_for_the_bandwidth():
    assert next(iter(REPORT["RUNS"]["cuda"].values()))[1:3] == ("gpu_attention", "bandwidth")
