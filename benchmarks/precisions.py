"""What each precision costs a trained model on a CPU: its perplexity on a text, and its memory.

TEXT is cut into passages of 512 tokens, and evenly spaced ones are scored. A rise in perplexity has
a 95% interval over them. Memory is what the process holds after a reply, beyond its imports.
"""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import runs
import torch

from lapa2_ext import generate
from lapa2_ext.evaluation import intervals
from lapa2_ext.hf.cpu_layers import cpu_layers

MODELS = ["HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-4.0-350m"]
DTYPES = ("float32", "bfloat16", "int8")


def measure(name: str, dtype: str, text: str, count: int, length: int) -> tuple[int, list[float]]:
    """The bytes, and each passage's mean loss."""
    imports = psutil.Process().memory_info().rss
    model, tokenizer = runs.load(name, dtype)
    generate(model, tokenizer, "Hello", system="Be kind.", max_new_tokens=4)
    size = psutil.Process().memory_info().rss - imports
    ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    passages = ids[: len(ids) // length * length].view(-1, 1, length)
    with torch.no_grad(), cpu_layers(model):
        chosen = passages[:: max(len(passages) // count, 1)][:count]
        return size, [float(model(x, labels=x).loss) for x in chosen]


def main() -> None:
    parser = runs.parser(__doc__, "precisions")
    parser.add_argument("text", type=Path, metavar="TEXT")
    parser.add_argument("--passages", type=int, default=16)
    options, rows = runs.parse(parser), []
    sizes = (3, 8) if options.quick else (options.passages, 512)
    text = options.text.read_text(encoding="utf-8")
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with ProcessPoolExecutor(1, **fresh) as pool:
        for name in MODELS[: 1 if options.quick else None]:
            found = {x: pool.submit(measure, name, x, text, *sizes).result() for x in DTYPES}
            full_size, exact = found["float32"]
            for dtype, (size, losses) in found.items():
                rise = intervals.mean([a - b for a, b in zip(losses, exact, strict=True)]).under(
                    "x"
                )
                rows.append(
                    {
                        "Model": Path(name).name,
                        "Weights": dtype,
                        "Perplexity": f"{math.exp(sum(losses) / len(losses)):.3f}",
                        "Rise": runs.cell(rise, "x", "+.2%"),
                        "MB": f"{size / 1e6:.0f}",
                        "Of float32": f"{size / full_size:.0%}",
                    }
                )
    runs.print_table(rows)


if __name__ == "__main__":
    main()
