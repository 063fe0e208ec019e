"""`load_cocon` and `generate_cocon`: from prompts and contents to texts."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lapa2_ext.control.schedules import LengthAware
from lapa2_ext.engine.generate import listed_prompts
from lapa2_ext.engine.result import Result
from lapa2_ext.related.cocon.block import Block
from lapa2_ext.related.cocon.engine import ContentEngine, ContentSteering, contents_and_taus


def load_cocon(path: str | os.PathLike[str]) -> Block:
    """The block in a file from `lapa2 train cocon`."""
    return Block.load(Path(path))


def generate_cocon(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: str | Iterable[str],
    *,
    block: Block,
    content: str | Sequence[str],
    tau: float | Sequence[float] = 0.0,
    alpha: float = 0.0,
    batch_size: int | None = None,
    seed: int | None = None,
    **generation_options: Any,
) -> list[Result]:
    """Continue each prompt, and work the content's words into the text.

    Args:
        block: from `load_cocon`. It must have been trained on this model.
        content: one text or several, for every prompt.
        tau: a constant bias on the attention to all contents, or one for each. Try 0 to 2.
        alpha: the strength of LaPA²'s bias on the contents, which keeps them from fading.
        batch_size, seed, generation_options: as for `generate`.
    """
    if not isinstance(block, Block):
        raise TypeError(f"block must come from load_cocon(), but is {block!r}")
    contents, taus = contents_and_taus(content, tau)
    steering = ContentSteering(contents=contents, taus=taus, content_schedule=LengthAware(alpha))
    listed = listed_prompts(prompts)
    engine = ContentEngine(model, tokenizer, block, batch_size=batch_size, **generation_options)
    return engine.run_all(listed, [steering] * len(listed), seed)
