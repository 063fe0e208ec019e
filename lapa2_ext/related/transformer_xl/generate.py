"""`load_xl` and `generate_xl`."""

import itertools
import os
from pathlib import Path

from lapa2_ext.control import values
from lapa2_ext.engine.result import Result
from lapa2_ext.engine.sampling import random_seed
from lapa2_ext.hf.loading import choose_device
from lapa2_ext.related.transformer_xl.model import TransformerXL
from lapa2_ext.related.transformer_xl.writing import Reader, write


def load_xl(folder: str | os.PathLike[str], device: str | None = None) -> TransformerXL:
    """The model in a folder from `lapa2 train xl`. By default it goes to a GPU, if there is one."""
    return TransformerXL.load(Path(folder)).to(choose_device(device))


def generate_xl(
    model: TransformerXL,
    prompt: str = "",
    *,
    prefix: str = "",
    alpha: float = values.DEFAULT_ALPHA,
    max_new_tokens: int = 512,
    mem_len: int = 256,
    temperature: float = 0.8,
    do_sample: bool = True,
    seed: int | None = None,
) -> Result:
    """Continue the prompt. The model's tokens are the bytes of UTF-8.

    Args:
        model: from `load_xl`.
        prefix: a text that stands before the prompt, and never leaves the memory.
        alpha: the strength of LaPA²'s bias on the prefix. 0 is off.
        mem_len: how many other bytes the memory holds.
        seed: makes sampling repeatable. By default torch's generator gives one.
    """
    if not isinstance(model, TransformerXL):
        raise TypeError(f"model must come from load_xl(), but is a {type(model).__name__}")
    if not (isinstance(prompt, str) and isinstance(prefix, str)):
        raise ValueError("the prompt and the prefix must each be one text")
    for name, count, least in (("max_new_tokens", max_new_tokens, 1), ("mem_len", mem_len, 0)):
        if not isinstance(count, int) or count < least:
            raise ValueError(f"{name} must be a whole number from {least} on, not {count!r}")
    if values.number("temperature", temperature) <= 0:
        raise ValueError("temperature must be above 0; for no randomness, pass do_sample=False")
    reader = Reader.of(model, prefix, prompt, mem_len, values.number("alpha", alpha))
    written = write(reader, temperature if do_sample else None, random_seed(seed))
    ids = [*itertools.islice(written, max_new_tokens)]
    return Result(prompt, bytes(ids).decode(errors="replace"), ids, finish_reason="length")
