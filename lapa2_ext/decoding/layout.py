"""How a prompt and its prefixes become tokens with spans. All index arithmetic is here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lapa2_ext.control.boosts import Boost, Boosts
from lapa2_ext.control.schedules import Schedule
from lapa2_ext.control.soft import Prefix, SoftPrefix
from lapa2_ext.hf import chat
from lapa2_ext.hf.soft import Placed
from lapa2_ext.hf.tokens import DecodedRow


@dataclass(frozen=True)
class Request:
    prompt: str
    prefixes: tuple[Prefix | None, ...]  # one for each branch
    chat: bool  # a text prefix is the system message, and the prompt is the user's turn
    alpha: float | None  # None for the job's schedule
    anchor_alpha: float | None  # None for no anchor

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str):
            raise ValueError(f"a prompt must be a text, not {self.prompt!r}")
        if self.anchor_alpha is not None and not self.prompt.strip():
            raise ValueError("the anchor has nothing to boost: the prompt is empty")
        try:
            "".join([self.prompt, *self.steering_texts()]).encode()
        except UnicodeEncodeError:
            raise ValueError("the text holds bytes that are not valid Unicode") from None

    def steering_texts(self) -> list[str]:
        return [prefix for prefix in self.prefixes if isinstance(prefix, str)]


@dataclass(frozen=True)
class Branch:
    ids: list[int]  # with filler in the slots of a soft prefix, and without PEFT's virtual tokens
    boosts: list[Boost]  # their positions count both
    soft: tuple[int, SoftPrefix] | None = None  # with its first position
    scheduled_text: Sequence[int] = ()  # the tokens of a text prefix that the schedule boosts

    def without_filler(self) -> "Branch":
        first, slots = (self.soft[0], self.soft[1].slots) if self.soft else (0, 0)
        return Branch(self.ids[:first] + self.ids[first + slots :], [])


@dataclass(frozen=True)
class Row:
    request: Request
    branches: list[Branch]

    @property
    def boosted(self) -> bool:
        return any(boost.alpha != 0 for branch in self.branches for boost in branch.boosts)


@dataclass(frozen=True)
class Layout:
    tokenizer: Any
    virtual: int = 0  # a PEFT model's tokens, which come first and are the span if none other is
    reference_joint: str | None = None  # for the authors' layout: what follows the prefix

    def row(self, request: Request) -> Row:
        """The anchor goes on the branches without a prefix, or on all if each has one."""
        anchor, has_base = request.anchor_alpha is not None, None in request.prefixes
        return Row(
            request,
            [
                self._branch(request, prefix, anchor and (prefix is None or not has_base))
                for prefix in request.prefixes
            ],
        )

    def _branch(self, request: Request, prefix: Prefix | None, anchor: bool) -> Branch:
        text = prefix if isinstance(prefix, str) else ""
        if self.reference_joint is not None and request.chat:
            raise ValueError("the reference layout has no chat; use a prefix")
        if self.reference_joint is not None:
            ids, spans = self._reference(text, request.prompt, anchor)
        else:
            ids, spans = (self._chat if request.chat else self._plain)(text, request.prompt, anchor)
        if not ids:
            raise ValueError("the prompt is empty, and this tokenizer has no start token")
        span, prompt = spans[0], spans[1] if anchor else range(0)
        guarded = ids[span.start : span.stop] if request.alpha is None else []

        soft = None
        if isinstance(prefix, SoftPrefix):
            at = int(prefix.after_start and ids[0] == self.tokenizer.bos_token_id)
            # The next token's logits need a real token to come from.
            ids = ids[:at] + ids[:1] * prefix.slots + (ids[at:] or ids)
            span, prompt = range(at, at + prefix.slots), _shifted(prompt, prefix.slots)
            soft = (at, prefix)
        span = range(self.virtual) if prefix is None else _shifted(span, self.virtual)
        boosts = (
            Boost(span, request.alpha),
            Boost(_shifted(prompt, self.virtual), request.anchor_alpha),
        )
        return Branch(ids, [boost for boost in boosts if boost.positions], soft, guarded)

    def _plain(self, prefix: str, prompt: str, anchor: bool) -> tuple[list[int], list[range]]:
        """Start token, prefix, a space unless one side has one, prompt."""
        touching = prefix and prompt and not (prefix[-1].isspace() or prompt[0].isspace())
        start, ids = self._start(), self._encode(prefix + (" " if touching else "") + prompt)
        span = _find(DecodedRow(self.tokenizer, ids), "prefix", prefix, 0) if prefix else range(0)
        spans = [span, range(span.stop, len(ids))] if anchor else [span]
        return start + ids, [_shifted(span, len(start)) for span in spans]

    def _chat(self, system: str, prompt: str, anchor: bool) -> tuple[list[int], list[range]]:
        ids = self._encode(chat.render(self.tokenizer, system or None, prompt))
        if not (system or anchor):
            return ids, [range(0)]
        decoded, template = DecodedRow(self.tokenizer, ids), chat.Template.of(self.tokenizer)
        span = range(0)
        if system:
            after = decoded.end_of(template.before_system.strip())
            span = _find(decoded, "system message", system.strip(), after)
        if not anchor:
            return ids, [span]
        marker = template.before_user.strip() if system else template.user_opening
        return ids, [
            span,
            _find(decoded, "prompt", prompt.strip(), decoded.end_of(marker, span.stop)),
        ]

    def _reference(self, prefix: str, prompt: str, anchor: bool) -> tuple[list[int], list[range]]:
        """Each span has its text's length but begins at the start token, so it ends one short."""
        ids = self._encode(f"{prefix}{self.reference_joint}{prompt}" if prefix else prompt)
        texts = [prefix, prompt] if anchor else [prefix]
        ids = self._start() + ids
        return ids, [range(min(len(self._encode(text)), len(ids))) for text in texts]

    def _start(self) -> list[int]:
        return [] if self.tokenizer.bos_token_id is None else [self.tokenizer.bos_token_id]

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _find(decoded: DecodedRow, name: str, wanted: str, after: int) -> range:
    found = decoded.find(wanted, after)
    if found is None:
        raise ValueError(f"the {name} {wanted!r} was not found among its own tokens")
    return found


def _shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # [rows, width], padded on the left
    real: Tensor  # bool [rows, width]
    boosts: Boosts
    soft: list[Placed]

    @classmethod
    def of(
        cls,
        rows: Sequence[Branch],
        device: torch.device,
        virtual: int = 0,
        schedule: Schedule | None = None,
    ) -> "Batch":
        width = max(len(row.ids) for row in rows)
        pads = [width - len(row.ids) for row in rows]
        # Padding repeats the row's first token, so a repetition penalty sees no foreign one.
        ids = [row.ids[:1] * pad + row.ids for row, pad in zip(rows, pads, strict=True)]
        real = torch.arange(width, device=device) >= torch.tensor(pads, device=device)[:, None]
        slots = torch.nn.functional.pad(real, (virtual, 0), value=True)
        boosts = Boosts.of([row.boosts for row in rows], slots, schedule)
        soft = [
            Placed(index, pads[index] + row.soft[0], row.soft[1])
            for index, row in enumerate(rows)
            if row.soft
        ]
        return cls(torch.tensor(ids, device=device), real, boosts, soft)
