"""Builds, tests and benchmarks this checkout on a GPU, offline, in runs that each fit in 9 minutes.

A run writes one results file, which is replaced after each stage. A stage that fails or runs out of
time keeps what it had printed. `--device cpu` measures the CPU, with no limit.
"""

import argparse
import contextlib
import datetime
import json
import os
import platform
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from importlib import metadata, util
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
FORMAT_VERSION = 1
GPU_SECONDS = 525
GRACE_SECONDS = 5  # for a stage to end, after each of two signals
# The most telling first. Each starts with the build, which takes seconds if it has been done.
RUNS = {
    "cuda": {
        "kernel": ("gpu_ptx", "gpu_attention", "bandwidth", "memcheck", "racecheck", "synccheck"),
        "tests": ("pytest", "triton"),
        "op": ("op", "options"),
        "generation": ("generation", "prefill", "explaining"),
        "memory": ("chats", "memory"),
        "serving": ("entry_points", "serving"),
        "serving-fp8": ("entry_points", "serving_fp8"),
    },
    "cpu": {
        "kernel": ("cpu_attention", "cpu_linear", "bandwidth"),
        "op": ("op", "options"),
        "chat": ("one_chat",),
        "generation": ("generation", "prefill", "explaining", "serving"),
        "memory": ("chats", "memory"),
    },
}
BUILD_STAGES = ("configure", "build")
SANITIZED_TESTS = [
    *("one_split_and_several", "holes_in_the_mask_and_an_unused_tail", "views", "paged_caches"),
    *("a_block_outside_the_pool_holds_no_key", "logits_that_keep_rising", "everything_at_once"),
    "a_second_query_for_some_spans",
]


class Stage(NamedTuple):
    name: str
    command: list[str | Path]
    seconds: int  # at most, on a GPU


def stages(run: str, device: str, quick: bool, build: Path) -> list[Stage]:
    on_gpu, tests = device == "cuda", build / "csrc" / "tests"
    settings = {
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": ROOT / "lapa2_ext",
        "LAPA2_EXTENSION": "ON",
        "Python_EXECUTABLE": sys.executable,
    }
    settings |= {"CMAKE_CUDA_ARCHITECTURES": "native"} if on_gpu else {"LAPA2_CUDA": "OFF"}
    configure = ["cmake", "-G", "Ninja", "-S", ROOT, "-B", build]
    configure += [f"-D{name}={value}" for name, value in settings.items()]
    programs = ["gpu_ptx", "gpu_attention"] if on_gpu else ["cpu_attention", "cpu_linear"]
    pytest = ["env", "OMP_NUM_THREADS=1", sys.executable, "-m", "pytest", "-q", "--tb=short"]
    parts = ("ops", "attention", "prompts", "hf", "engine", "serving")
    pytest += ["-m", "gpu", *(f"python_tests/{part}" for part in parts)]
    pytest += ["-n", "14"] if util.find_spec("xdist") else []  # Triton compiles for each case

    def benchmark(name: str, seconds: int, *options: str) -> Stage:
        command = [sys.executable, f"benchmarks/{name}.py", "--device", device, *options]
        return Stage(name, command + ["--quick"] * quick, seconds)

    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--tool"]
    targets = ["_C", *[f"{device}_bandwidth", *programs] * (run == "kernel")]
    known = [
        Stage("configure", configure, 30),
        Stage("build", ["cmake", "--build", build, "-t", *targets], 150),
        *(Stage(program, [tests / program], 40) for program in programs),
        Stage("bandwidth", [build / "benchmarks" / f"{device}_bandwidth"], 60),
        *(
            Stage(tool, [*sanitizer, tool, tests / "gpu_attention", *SANITIZED_TESTS], 65)
            for tool in ("memcheck", "racecheck", "synccheck")
        ),
        Stage("pytest", [*pytest, "-k", "not triton"], 170),
        Stage("triton", [*pytest, "-k", "triton"], 170),
        benchmark("op", 240),
        benchmark("options", 100),
        benchmark("one_chat", 0),
        benchmark("generation", 220),
        benchmark("prefill", 60),
        benchmark("explaining", 60),
        benchmark("chats", 200),
        benchmark("memory", 100),
        # vLLM finds our plugin by these, which an installation would write.
        Stage("entry_points", [sys.executable, "setup.py", "--quiet", "egg_info"], 15),
        benchmark("serving", 330),
        benchmark("serving", 330, "--cache", "fp8")._replace(name="serving_fp8"),
    ]
    by_name = {stage.name: stage for stage in known}
    return [by_name[name] for name in (*BUILD_STAGES, *RUNS[device][run])]


def run(command: list[str | Path], seconds: float | None = None) -> tuple[str, str]:
    """The outcome and the output. At the limit, the command's children are stopped with it."""
    path = os.pathsep.join(
        [sysconfig.get_path("scripts"), os.environ["PATH"], "/usr/local/cuda/bin"]
    )
    imports = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PATH": path, "PYTHONPATH": imports}
    environment |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            return "failed", str(error)
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
            process.send_signal(signal.SIGINT)  # pytest names its failures only at its end
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # the next stage needs its memory
                process.wait(GRACE_SECONDS)
        log.seek(0)
        return outcome, log.read().replace(f"{ROOT}/", "")


def read_output(output: str, passed: bool) -> dict[str, list[Any]]:
    """The rows of the tables, the remarks, and the end of all other text."""
    rows, remarks, text = [], [], []
    columns: list[str] = []
    for line in output.splitlines():
        cells = line.split("\t")
        if line.startswith("# "):
            remarks.append(line[2:])
        elif not line:
            columns = []
        elif len(cells) == 1:
            text.append(line)
        elif len(cells) == len(columns):
            rows.append(dict(zip(columns, map(_value, cells), strict=True)))
        else:
            columns = cells
    log = text[-150:] if not passed else [] if rows else text[-1:]
    return {"rows": rows, "remarks": remarks, "log": log}


def _value(cell: str) -> Any:
    try:
        return json.loads(cell)
    except json.JSONDecodeError:
        return None if cell == "-" else cell


def describe(device: str, commit: str | None) -> dict[str, Any]:
    def first_line(*command: str) -> str | None:
        outcome, output = run([*command], 10)
        return output.strip().partition("\n")[0] if outcome == "passed" else None

    if device == "cuda":
        hardware = first_line("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
        if hardware is None:
            raise SystemExit("nvidia-smi finds no GPU; rehearse with --device cpu --quick")
    else:
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        hardware = name[1] if name else platform.machine()
    return {
        "format_version": FORMAT_VERSION,
        "date": datetime.date.today().isoformat(),
        "commit": commit or first_line("git", "describe", "--always", "--dirty"),
        "hardware": hardware,
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        **{package: metadata.version(package) for package in ("torch", "transformers")},
    }


def run_stages(
    plan: Sequence[Stage], report: dict[str, Any], path: Path, deadline: float | None
) -> bool:
    """Whether all passed. With no deadline, no stage has a limit either."""
    results = report["stages"] = {stage.name: {"outcome": "not run"} for stage in plan}

    def save() -> None:
        draft = path.with_suffix(".part")
        draft.write_text(json.dumps(report, indent=1) + "\n")
        draft.replace(path)

    save()  # a path that cannot be written must not cost the run
    for name, command, seconds in plan:
        begin = time.monotonic()
        limit = None if deadline is None else min(seconds, deadline - begin)
        if limit is not None and limit <= 0:
            break
        outcome, output = run(command, limit)
        taken, passed = round(time.monotonic() - begin), outcome == "passed"
        results[name] = {"outcome": outcome, "seconds": taken, **read_output(output, passed)}
        save()
        print(f"== {name}: {outcome} in {taken} s")
        print("" if name in BUILD_STAGES and passed else output[-4000:], end="", flush=True)
        if name in BUILD_STAGES and not passed:
            break
    return all(result["outcome"] == "passed" for result in results.values())


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "run",
        nargs="?",
        default="kernel",
        help="; ".join(f"on {x}: {', '.join(runs)}" for x, runs in RUNS.items()),
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to rehearse the run")
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/DEVICE-RUN.json")
    parser.add_argument("--commit", help="the commit to record, for a copy without .git")
    parser.add_argument(
        "--only", nargs="+", metavar="STAGE", help="these of its stages, after the build"
    )
    parser.add_argument("--seconds", type=float, default=GPU_SECONDS, help="the limit on a GPU")
    options = parser.parse_args()
    build = ROOT / "build" / "report"
    if options.run not in (runs := RUNS[options.device]):
        parser.error(f"no run {options.run}; there are {', '.join(runs)}")
    plan = stages(options.run, options.device, options.quick, build)
    if unknown := set(options.only or ()) - {stage.name for stage in plan}:
        parser.error(f"no stage {min(unknown)}; there are {', '.join(s.name for s in plan)}")
    partial = options.quick or options.only  # must not replace the current figures
    folder = build if partial else ROOT / "benchmarks" / "results"
    path = options.output or folder / f"{options.device}-{options.run}.json"
    report = {**describe(options.device, options.commit), "quick": options.quick}
    path.parent.mkdir(parents=True, exist_ok=True)
    if options.only:
        plan = [stage for stage in plan if stage.name in (*BUILD_STAGES, *options.only)]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # so the stage is stopped too
    deadline = start + options.seconds if options.device == "cuda" else None
    passed = run_stages(plan, report, path, deadline)
    print(f"Wrote {path}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
