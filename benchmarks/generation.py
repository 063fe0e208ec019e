"""Times whole generations under the defaults, against the stock `generate()` with no bias.

Texts go on from a prefix and are sampled with top-k 200. Chats have a rule and an earlier turn, and
are greedy.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import harness
import torch
from models import PREFIX, PROMPT, random_chats, random_model, unsteered

import lapa2_ext

Runs = dict[str, Callable[..., object]]


class Work(NamedTuple):
    model: str
    kind: str
    rows: int
    tokens: int


WORK = {
    "cpu": [
        *(Work("gpt2", "texts", rows, 256) for rows in (16, 1)),
        *(Work("SmolLM2-360M", "chats", rows, tokens) for rows, tokens in ((16, 128), (1, 64))),
    ],
    "cuda": [Work("Llama-3-8B", "chats", rows, 256) for rows in (1, 32)],
}
QUICK = [Work("tiny", "texts", 2, 8), Work("tiny", "chats", 2, 8)]
ROUNDS = {"cpu": 2, "cuda": 1}
CHAT_TOKENS = 64


def for_texts(model: Any, tokenizer: Any, rows: int) -> Runs:
    ids = torch.tensor([tokenizer.encode(f"1 {PREFIX} {PROMPT}")], device=model.device)
    sampling = {"do_sample": True, "top_k": 200, "num_return_sequences": rows}
    stock = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **sampling}
    spans = [lapa2_ext.Span(positions=(1, 4), schedule=lapa2_ext.HeadFloor())]
    return {
        "stock": functools.partial(unsteered, model, **stock),
        "steered": functools.partial(lapa2_ext.steered(model, spans=spans).generate, **stock),
        "generate": functools.partial(
            lapa2_ext.generate, model, tokenizer, PROMPT, prefix=PREFIX, batch_size=rows, **sampling
        ),
    }


def for_chats(model: Any, tokenizer: Any, rows: int) -> Runs:
    chats, inputs = random_chats(model, tokenizer, rows, system=16, each=(CHAT_TOKENS - 25) // 3)
    stock = {**inputs, "do_sample": False}
    return {
        "stock": functools.partial(unsteered, model, **stock),
        "steered": functools.partial(lapa2_ext.steered(model, tokenizer).generate, **stock),
        "generate": functools.partial(
            lapa2_ext.generate, model, tokenizer, chats, batch_size=rows, do_sample=False
        ),
    }


def logits_of(run: Callable[..., object], **options: Any) -> torch.Tensor:
    """Along one forced text, which is long enough for a CUDA graph to replay."""
    seen = []

    def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        seen.append(scores.clone())
        return torch.zeros_like(scores).index_fill(1, ids.new_tensor([20 + len(seen)]), 1e4)

    run(max_new_tokens=6, logits_processor=[force], **options)
    return torch.stack(seen)


def check(runs: Runs, tolerance: float) -> None:
    for actual, expected in (
        (logits_of(runs["generate"], schedule=lapa2_ext.Constant(0)), logits_of(runs["stock"])),
        (logits_of(runs["generate"]), logits_of(runs["steered"])),
    ):
        is_open = actual.isfinite()  # the guard against recitals may ban a token
        error = (actual - expected)[is_open].norm() / expected[is_open].norm()
        if not error <= tolerance:
            raise SystemExit(f"the logits are off by {error:.1%}")


def main() -> None:
    options, table = harness.arguments(__doc__), harness.Table()
    load = functools.lru_cache(maxsize=1)(random_model)
    for work in QUICK if options.quick else WORK[options.device]:
        model, tokenizer = load(work.model, options.device)
        runs = (for_chats if work.kind == "chats" else for_texts)(model, tokenizer, work.rows)
        check(runs, tolerance=1e-4 if model.dtype == torch.float32 else 0.15)
        calls = {x: functools.partial(run, max_new_tokens=work.tokens) for x, run in runs.items()}
        times = harness.medians(
            calls, 1 if options.quick else ROUNDS[options.device], options.device
        )
        for name, time in times.items():
            row = {"loop": name, "seconds": time, "vs stock": times["stock"] / time}
            table.add(work._asdict() | row)


if __name__ == "__main__":
    main()
