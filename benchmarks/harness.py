"""What the Python benchmarks share: their options, their clock and their tables."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping

import torch


def arguments(description: str | None, **choices: list[str]) -> argparse.Namespace:
    """`choices` has each further option's, with its default first."""
    parser = argparse.ArgumentParser(description=description)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to rehearse the run")
    for name, values in choices.items():
        parser.add_argument(f"--{name}", choices=values, default=values[0])
    return parser.parse_args()


def seconds(call: Callable[[], object], device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def medians(
    calls: Mapping[str, Callable[[], object]], rounds: int, device: str
) -> dict[str, float]:
    """Seconds for each call. They take turns, so a drift of the machine reaches them all."""
    times = [{name: seconds(call, device) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(lap[name] for lap in times) for name in calls}


def as_one(calls: list[Callable[[], object]], device: str) -> Callable[[], None]:
    """All the calls, warmed up. On a GPU they are a graph, so that Python sets no pace."""

    def run() -> None:
        for call in calls:
            call()

    run()
    if device == "cpu":
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return lambda: (graph.replay(), calls)[0]  # the graph needs the calls' tensors alive


class Table:
    """Prints rows with tabs as they come. A blank line starts a table, and # a remark."""

    def __init__(self) -> None:
        self._columns: list[str] = []

    def add(self, row: Mapping[str, object]) -> None:
        if list(row) != self._columns:
            self._columns = list(row)
            print("\n" + "\t".join(row))
        cells = (round(cell, 2) if isinstance(cell, float) else cell for cell in row.values())
        print(*("-" if cell is None else cell for cell in cells), sep="\t", flush=True)


def remark(text: str) -> None:
    print("#", text.strip().partition("\n")[0], flush=True)
