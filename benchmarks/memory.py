"""Measures the peak memory of `generate` on gpt2, beyond what the imports take."""

import resource

import harness
import torch
from models import PREFIX, PROMPT, random_model

from lapa2_ext import generate


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    options = harness.arguments(__doc__)
    rows, tokens = (2, 4) if options.quick else (64, 512)
    imports = peak_bytes(options.device)
    model, tokenizer = random_model("gpt2", options.device)
    generate(
        model,
        tokenizer,
        PROMPT,
        prefix=PREFIX,
        num_return_sequences=rows,
        batch_size=rows,
        max_new_tokens=tokens,
    )
    peak, config = peak_bytes(options.device) - imports, model.config
    weights = sum(weight.nbytes for weight in model.parameters())
    cache = 2 * config.n_layer * config.n_embd * model.dtype.itemsize * rows * tokens
    sizes = {"peak MB": peak / 1e6, "weights MB": weights / 1e6, "cache MB": cache / 1e6}
    harness.Table().add(
        {"rows": rows, "tokens": tokens, **sizes, "caches": (peak - weights) / cache}
    )


if __name__ == "__main__":
    main()
