"""Times whole generations, sampled with top-k 200, against the stock `generate()` with no bias."""

import functools
from collections.abc import Callable
from typing import Any

import harness
import torch
from models import PREFIX, PROMPT, random_model

import lapa2_ext

# The model's shape, its numbers of rows, the new tokens and the rounds.
SETTINGS = {"cpu": ("gpt2", [16], 256, 3), "cuda": ("Llama-3-8B", [1, 32], 256, 1)}
QUICK = ("tiny", [2], 8, 1)


def contenders(model: Any, tokenizer: Any, rows: int) -> dict[str, Callable[..., object]]:
    ids = torch.tensor([tokenizer.encode(f"1 {PREFIX} {PROMPT}")], device=model.device)
    sampling = {"do_sample": True, "top_k": 200, "num_return_sequences": rows}
    stock = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **sampling}

    def steer(**options: Any) -> object:
        with lapa2_ext.steer(
            model, spans=[lapa2_ext.Span(positions=(1, 4))], schedule=lapa2_ext.HeadFloor()
        ):
            return model.generate(**stock, **options)

    ours = functools.partial(
        lapa2_ext.generate, model, tokenizer, PROMPT, batch_size=rows, **sampling
    )
    air = lapa2_ext.Air(PREFIX, against="7 8 9")
    return {
        "stock": functools.partial(model.generate, **stock),
        "steer": steer,
        "generate": functools.partial(ours, prefix=PREFIX),
        "generate, Air": functools.partial(ours, method=air),
    }


def logits_of(run: Callable[..., object], **options: Any) -> torch.Tensor:
    """Along one forced text, which is long enough for a CUDA graph to replay."""
    seen = []

    def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        seen.append(scores.clone())
        scores[:, 7 + len(seen)] = 1e4
        return scores

    run(max_new_tokens=6, logits_processor=[force], **options)
    return torch.stack(seen)


def check(runs: dict[str, Callable[..., object]], tolerance: float) -> None:
    for actual, expected in (
        (logits_of(runs["generate"], schedule=lapa2_ext.Constant(0)), logits_of(runs["stock"])),
        (logits_of(runs["generate"]), logits_of(runs["steer"])),
    ):
        error = (actual - expected).norm() / expected.norm()
        if not error <= tolerance:
            raise SystemExit(f"the logits are off by {error:.1%}")


def main() -> None:
    options = harness.arguments(__doc__)
    shape, row_counts, tokens, rounds = QUICK if options.quick else SETTINGS[options.device]
    (model, tokenizer), table = random_model(shape, options.device), harness.Table()
    for rows in row_counts:
        runs = contenders(model, tokenizer, rows)
        check(runs, tolerance=1e-4 if model.dtype == torch.float32 else 0.15)
        calls = {name: functools.partial(run, max_new_tokens=tokens) for name, run in runs.items()}
        times = harness.medians(calls, rounds, options.device)
        for name, time in times.items():
            case = {"model": shape, "rows": rows, "tokens": tokens, "loop": name}
            table.add({**case, "seconds": time, "vs stock": times["stock"] / time})


if __name__ == "__main__":
    main()
