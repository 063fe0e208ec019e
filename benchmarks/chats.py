"""Time and memory for 16 chats with one long system message, against the stock loop with no bias.

Ours has calibrated heads. Each loop runs in a process of its own.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import harness
import torch
from memory import peak_bytes
from models import random_model

from lapa2_ext import generate
from lapa2_ext.control.heads import Heads, Role
from lapa2_ext.hf import origins
from lapa2_ext.hf.head_files import save_heads

ROWS = 16
# The model's shape, the system message's tokens and the new ones.
SETTINGS, QUICK = ("SmolLM2-360M", 1000, 128), ("tiny", 100, 4)


def measure(loop: str, device: str, quick: bool, heads: Path) -> dict[str, float]:
    (shape, length, tokens), imports = QUICK if quick else SETTINGS, peak_bytes(device)
    model, tokenizer = random_model(shape, device)
    config, weights = model.config, sum(weight.nbytes for weight in model.parameters())
    gates = (config.num_hidden_layers, config.num_attention_heads, len(Role), config.head_dim + 2)
    save_heads(heads, Heads(origins.origin_of(model), torch.randn(gates) / 20))

    def words(count: int) -> str:
        return " ".join(map(str, torch.randint(2, 8, (count,)).tolist()))

    system = {"role": "system", "content": words(length)}
    chats = [[system, {"role": "user", "content": words(10 + row)}] for row in range(ROWS)]
    tokenizer.pad_token, tokenizer.padding_side = "0", "left"
    inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt").to(device)

    def run(count: int) -> None:
        sampling = {"do_sample": True, "top_k": 200, "max_new_tokens": count}
        if loop == "stock":
            model.generate(inputs.input_ids, attention_mask=inputs.attention_mask, **sampling)
        else:
            generate(model, tokenizer, chats, heads=heads, **sampling)

    if device == "cuda":
        run(5)  # loads the kernels
    seconds, peak = harness.seconds(lambda: run(tokens), device), peak_bytes(device) - imports
    return {"seconds": seconds, "peak MB": peak / 1e6, "beyond the weights": (peak - weights) / 1e6}


def main() -> None:
    options, table, found = harness.arguments(__doc__), harness.Table(), {}
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, **fresh) as pool:
        for loop in ("stock", "generate"):
            settings = (loop, options.device, options.quick, Path(folder, loop))
            own = found[loop] = pool.submit(measure, *settings).result()
            table.add({"loop": loop, **own, "vs stock": found["stock"]["seconds"] / own["seconds"]})


if __name__ == "__main__":
    main()
