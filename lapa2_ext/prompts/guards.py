"""The logits processors that a batch's requests ask for."""

from collections.abc import Sequence
from typing import Any

from transformers import LogitsProcessorList, PreTrainedTokenizerBase

from lapa2_ext.prompts.echo import EchoGuard
from lapa2_ext.prompts.never import NeverGuard


def guarded(
    options: dict[str, Any],
    tokenizer: PreTrainedTokenizerBase | None,
    echoes: Sequence[Sequence[Sequence[int]]],
    never: Sequence[Sequence[str]],
    prompt_width: int,
) -> dict[str, Any]:
    """What to change in the options of `generate()`. Each row has the tokens of the texts that may
    not be recited, and the texts that may not appear."""
    guards: list[Any] = [EchoGuard.of(tokenizer, echoes)] if any(echoes) else []
    guards += [NeverGuard(tokenizer, never, prompt_width)] if any(never) else []
    theirs = options.get("logits_processor") or ()
    return {"logits_processor": LogitsProcessorList([*theirs, *guards])} if guards else {}
