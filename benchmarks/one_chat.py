"""One steered chat on a CPU at each precision, beside llama.cpp at Q8_0 if that is installed.

Replies are greedy and under the default. Tokens a second count from the first token to the last,
with our sampling and without llama.cpp's. The contenders take turns, and each figure is a median.
"""

import collections
import copy
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import harness
import llama_cpp
import torch
from models import random_chats, random_model

from lapa2_ext import generate, quantize
from lapa2_ext.hf.cpu_layers import cpu_layers

# Each model's shape as a Llama, which is all that llama.cpp is given, and as we run it.
MODELS = {"SmolLM2-360M": "SmolLM2-360M", "granite-4.0-350m": "granite-4.0-350m, its own code"}
PEER, ROWS = "llama.cpp, Q8_0", 16


class Sizes(NamedTuple):
    chat: int = 120
    long_chat: int = 500
    new: int = 96
    new_for_many: int = 24
    rounds: int = 5


class Clock:
    """A streamer that notes when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def token_times(model: Any, tokenizer: Any, rows: int, length: int, new: int) -> list[float]:
    """In seconds from the call."""
    chats, _ = random_chats(model, tokenizer, rows, system=length - 99, each=30)
    clock, start = Clock(), time.perf_counter()
    generate(model, tokenizer, chats, do_sample=False, max_new_tokens=new, streamer=clock)
    return [x - start for x in clock.times[1:]]


@torch.no_grad()
def linear_seconds(model: Any) -> float:
    """Of a step's linear layers alone, on our kernels."""
    layers = [x for x in model.modules() if isinstance(x, torch.nn.Linear)]
    pairs = [(x, torch.randn(1, 1, x.in_features, dtype=model.dtype)) for x in layers]
    with cpu_layers(model):
        return harness.medians({"": lambda: [layer(x) for layer, x in pairs]}, 15, "cpu")[""]


def our_figures(model: Any, tokenizer: Any, sizes: Sizes) -> dict[str, float]:
    before, one = linear_seconds(model), token_times(model, tokenizer, 1, sizes.chat, sizes.new)
    linear = (before + linear_seconds(model)) / 2  # the memory's bandwidth drifts
    many = token_times(model, tokenizer, ROWS, sizes.chat, sizes.new_for_many)
    return {
        "tokens a second": (len(one) - 1) / (one[-1] - one[0]),
        "step vs linear": statistics.median(b - a for a, b in itertools.pairwise(one)) / linear,
        "first token, s": token_times(model, tokenizer, 1, sizes.long_chat, 1)[0],
        f"for {ROWS} chats": ROWS * (len(many) - 1) / (many[-1] - many[0]),
    }


def peer_figures(file: Path, sizes: Sizes, with_many: bool) -> dict[str, float]:
    """Its prefill of many chats takes long, so only one round has them."""
    found = {
        "tokens a second": (sizes.new - 1) / llama_cpp.seconds(file, 1, sizes.chat, sizes.new)[1],
        "first token, s": llama_cpp.seconds(file, 1, sizes.long_chat, 2)[0],
    }
    if with_many:
        _, steps = llama_cpp.seconds(file, ROWS, sizes.chat, sizes.new_for_many)
        found[f"for {ROWS} chats"] = ROWS * (sizes.new_for_many - 1) / steps
    return found


def compared(llama: str, own: str, sizes: Sizes, folder: Path) -> dict[str, dict[str, list[float]]]:
    if has_peer := llama_cpp.is_installed():
        llama_cpp.save(random_model(llama, "cpu")[0], folder)
    else:
        harness.remark("llama.cpp was not measured: it is not installed")
    model, tokenizer = random_model(own, "cpu")
    ours = {"bfloat16": copy.deepcopy(model).bfloat16(), "int8": quantize(copy.deepcopy(model))}
    laps: Any = collections.defaultdict(lambda: collections.defaultdict(list))
    for lap in range(sizes.rounds):
        # float32 is slow, and is there only for scale.
        models = ours if lap else {"float32": model} | ours
        found = {name: our_figures(x, tokenizer, sizes) for name, x in models.items()}
        if has_peer:
            found[PEER] = peer_figures(folder / "Q8_0", sizes, with_many=not lap)
        for name, figures in found.items():
            for figure, value in figures.items():
                laps[name][figure].append(value)
    return dict(laps)


def main() -> None:
    options, table = harness.arguments(__doc__), harness.Table()
    sizes = Sizes(110, 120, 3, 2, 1) if options.quick else Sizes()
    for llama, own in ({"tiny": "tiny"} if options.quick else MODELS).items():
        with tempfile.TemporaryDirectory() as folder:
            laps = compared(llama, own, sizes, Path(folder))
        for name, figures in laps.items():
            medians = {x: statistics.median(values) for x, values in figures.items()}
            table.add({"model": llama, "weights": name} | dict.fromkeys(laps["int8"]) | medians)


if __name__ == "__main__":
    main()
