"""How a prompt, with its prefix or system message, becomes a row of tokens with spans."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lapa2_ext.control.boosts import Boost, Boosts
from lapa2_ext.hf import chat
from lapa2_ext.hf.tokens import DecodedRow


@dataclass(frozen=True)
class Request:
    prompt: str
    prefix: str | None
    system: str | None
    alpha: float
    anchor: bool

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str):
            raise ValueError(f"a prompt must be a text, not {self.prompt!r}")
        if self.prefix is not None and self.system is not None:
            raise ValueError("give a prefix or a system message, not both")
        if self.anchor and not self.prompt.strip():
            raise ValueError("the anchor has nothing to boost: the prompt is empty")
        try:
            f"{self.prefix}{self.system}{self.prompt}".encode()
        except UnicodeEncodeError:
            raise ValueError("the text holds bytes that are not valid Unicode") from None


@dataclass(frozen=True)
class Row:
    request: Request
    ids: list[int]
    boosts: list[Boost]  # positions count the virtual tokens, `ids` does not hold them


def lay_out(tokenizer: Any, request: Request, virtual: int = 0) -> Row:
    """Plain text: start token, prefix, a space unless one side has one, prompt. With a system
    message: the tokenizer's chat template. A PEFT adapter's `virtual` tokens come before either,
    and are the target if there is no other."""
    if request.system is None:
        target, prompt = request.prefix or "", request.prompt
        touching = target and prompt and not (target[-1].isspace() or prompt[0].isspace())
        before, between = "", " " if touching else ""
        start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        text = target + between + prompt
    else:
        template = chat.Template.of(tokenizer)
        target, prompt = request.system.strip(), request.prompt.strip()
        before, between = template.before_system.strip(), template.before_user.strip()
        start, text = [], chat.render(tokenizer, request.system, request.prompt)
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if not start and not ids:
        raise ValueError("the prompt is empty, and this tokenizer has no start token")

    decoded = DecodedRow(tokenizer, ids)

    def find(name: str, wanted: str, after: int) -> range:
        found = decoded.find(wanted, after)
        if found is None:
            raise ValueError(f"the {name} {wanted!r} was not found among its own tokens")
        return found

    spans = []
    if target:
        name = "prefix" if request.system is None else "system message"
        spans.append(find(name, target, decoded.end_of(before)))
    if request.anchor and request.system is None:
        spans.append(range(spans[0].stop if spans else 0, len(ids)))
    elif request.anchor:
        spans.append(find("prompt", prompt, decoded.end_of(between, spans[0].stop)))

    shift = virtual + len(start)
    spans = [range(span.start + shift, span.stop + shift) for span in spans if span]
    if virtual and not target:
        spans.insert(0, range(virtual))
    return Row(request, start + ids, [Boost(span, request.alpha) for span in spans])


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # [rows, width], padded on the left
    real: Tensor  # bool [rows, width]
    boosts: Boosts

    @classmethod
    def of(cls, rows: Sequence[Row], virtual: int, device: torch.device) -> "Batch":
        width = max(len(row.ids) for row in rows)
        pads = [width - len(row.ids) for row in rows]
        # Padding repeats the row's first token, so a repetition penalty sees no foreign one.
        ids = [row.ids[:1] * pad + row.ids for row, pad in zip(rows, pads, strict=True)]
        real = torch.arange(width, device=device) >= torch.tensor(pads, device=device)[:, None]
        slots = torch.nn.functional.pad(real, (virtual, 0), value=True)
        boosts = Boosts.of([row.boosts for row in rows], slots)
        return cls(torch.tensor(ids, device=device), real, boosts)
