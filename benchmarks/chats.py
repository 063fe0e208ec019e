"""Time and memory for 16 chats with one long system message, against the stock loop with no bias.

Each loop runs in a process of its own.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import harness
from memory import peak_bytes
from models import random_chats, random_model, unsteered

from lapa2_ext import generate

ROWS = 16
# The model's shape, the system message's tokens and the new ones.
SETTINGS, QUICK = ("SmolLM2-360M", 1000, 128), ("tiny", 100, 4)


def measure(loop: str, device: str, quick: bool) -> dict[str, float]:
    (shape, length, tokens), imports = QUICK if quick else SETTINGS, peak_bytes(device)
    model, tokenizer = random_model(shape, device)
    weights = sum(weight.nbytes for weight in model.parameters())
    chats, inputs = random_chats(model, tokenizer, ROWS, length, each=10)

    def run(count: int) -> None:
        sampling = {"do_sample": True, "top_k": 200, "max_new_tokens": count}
        if loop == "stock":
            unsteered(model, **inputs, **sampling)
        else:
            generate(model, tokenizer, chats, **sampling)

    if device == "cuda":
        run(5)  # loads the kernels
    seconds, peak = harness.seconds(lambda: run(tokens), device), peak_bytes(device) - imports
    return {"seconds": seconds, "peak MB": peak / 1e6, "beyond the weights": (peak - weights) / 1e6}


def main() -> None:
    options, table, found = harness.arguments(__doc__), harness.Table(), {}
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with ProcessPoolExecutor(1, **fresh) as pool:
        for loop in ("stock", "generate"):
            own = found[loop] = pool.submit(measure, loop, options.device, options.quick).result()
            table.add({"loop": loop, **own, "vs stock": found["stock"]["seconds"] / own["seconds"]})


if __name__ == "__main__":
    main()
