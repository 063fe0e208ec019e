"""The logits processors that a batch's requests ask for."""

from collections.abc import Sequence
from typing import Any

from transformers import LogitsProcessorList, PreTrainedTokenizerBase

from lapa2_ext.prompts.echo import EchoGuard
from lapa2_ext.prompts.never import NeverGuard
from lapa2_ext.prompts.requests import Request


def guarded(
    options: dict[str, Any],
    tokenizer: PreTrainedTokenizerBase | None,
    requests: Sequence[Sequence[Request]],
    never: Sequence[Sequence[str]],
    prompt_width: int,
) -> dict[str, Any]:
    """What to change in the options of `generate()`. Each row has its branches' requests, and the
    texts that may not appear."""
    echoes = [[text for request in row for text in request.guarded] for row in requests]
    starts = [max(prompt_width - row[0].begun, 0) for row in requests]
    guards: list[Any] = [EchoGuard.of(tokenizer, echoes)] if any(echoes) else []
    guards += [NeverGuard(tokenizer, never, starts)] if any(never) else []
    theirs = options.get("logits_processor") or ()
    return {"logits_processor": LogitsProcessorList([*theirs, *guards])} if guards else {}
