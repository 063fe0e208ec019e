"""Times a prefill of 4,096 tokens, and measures its memory, against the stock one with no bias.

The model has 8 layers of SmolLM2-135M's shape. Memory is the peak of the call's own tensors.
"""

import functools
from collections.abc import Callable
from typing import Any

import harness
import torch
from models import random_model
from torch.profiler import ProfilerActivity, profile

from lapa2_ext import Constant, HeadFloor, ShareFloor, Span, generate, steered

# The long span gets a floor of 0.9, since it has more than the usual floor already.
SHORT, LONG = [(3, 63)], [(3, 2051)]
EIGHT = [(3 + 20 * i, 23 + 20 * i) for i in range(8)]
CASES = {
    "Constant, 60 tokens": (Constant(1, prefill=True), SHORT),
    "Constant, 8 spans of 20": (Constant(1, prefill=True), EIGHT),
    "HeadFloor, 60 tokens": (HeadFloor(prefill=True), SHORT),
    "HeadFloor, 8 spans of 20": (HeadFloor(prefill=True), EIGHT),
    "HeadFloor, 2,048 tokens": (HeadFloor(0.9, prefill=True), LONG),
    "ShareFloor, 60 tokens": (ShareFloor(prefill=True), SHORT),
    "ShareFloor, 2,048 tokens": (ShareFloor(0.9, prefill=True), LONG),
}


def peak_megabytes(call: Callable[[], object], device: str) -> float:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        call()
    events = [x for x in run.profiler.kineto_results.events() if x.name() == "[memory]"]
    changes = [x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item() / 1e6


def biased(model: Any, length: int, rounds: int, device: str) -> None:
    ids = torch.randint(2, 10, (1, length), device=device)
    bots = {"no bias": model}
    for name, (schedule, edges) in CASES.items():
        scaled = [(a * length // 4096, b * length // 4096) for a, b in edges]
        bots[name] = steered(model, spans=[Span(positions=x, schedule=schedule) for x in scaled])
    calls = {x: functools.partial(bot.generate, ids, max_new_tokens=1) for x, bot in bots.items()}
    memory = {name: peak_megabytes(call, device) for name, call in calls.items()}
    times, table = harness.medians(calls, rounds, device), harness.Table()
    for name in calls:
        time = {"seconds": times[name], "time ratio": times[name] / times["no bias"]}
        peak = {"MB": memory[name], "memory ratio": memory[name] / memory["no bias"]}
        table.add({"tokens": length, "bias": name, **time, **peak})


def padded(length: int, device: str) -> None:
    """One long prompt alone and among short ones, on a model so small that the mask would show."""
    model, tokenizer = random_model("narrow", device)
    settings = {"prefix": "2 3", "schedule": HeadFloor(prefill=True), "max_new_tokens": 1}
    table = harness.Table()
    for short in (0, 15):
        prompts = ["5 " * length, *["5 6"] * short]
        call = functools.partial(generate, model, tokenizer, prompts, **settings)
        table.add({"tokens": length, "short prompts": short, "MB": peak_megabytes(call, device)})


def main() -> None:
    options = harness.arguments(__doc__)
    shape, length, rounds = (
        ("tiny", 512, 1) if options.quick else ("SmolLM2-135M, 8 layers", 4096, 5)
    )
    biased(random_model(shape, options.device)[0], length, rounds, options.device)
    padded(2 * length - 192, options.device)


if __name__ == "__main__":
    main()
