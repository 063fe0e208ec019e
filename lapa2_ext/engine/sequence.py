"""What the engine works on, as plain data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lapa2_ext.control.messages import Messages
from lapa2_ext.control.steering import Steering
from lapa2_ext.engine.result import FinishReason
from lapa2_ext.prompts.requests import Request


@dataclass(frozen=True)
class RequestGroup:
    """A prompt's requests: one for each branch of the method."""

    prompt: str | Messages
    steering: Steering
    requests: list[Request]

    @property
    def is_chat(self) -> bool:
        return self.steering.is_chat(self.prompt)

    @property
    def widths(self) -> set[int]:
        return {len(request.ids) for request in self.requests}

    @property
    def ids(self) -> list[int]:
        """The prompt as logits processors, stopping criteria and streamers see it."""
        return self.requests[0].without_filler()


class Seed(NamedTuple):
    """Names the random numbers of one sample."""

    of_call: int
    prompt: int  # its number in the call or the job
    sample: int


class Constraint(Protocol):
    """It acts on one sequence, after the logits processors. Each method gets the new tokens."""

    def restrict(self, reply: list[int], scores: Tensor) -> None:
        """Changes the next token's scores, [vocabulary], in place."""

    def is_over(self, reply: list[int]) -> bool: ...


@dataclass(eq=False)
class Sequence:
    """One sample of one prompt. Every branch of the method is fed its tokens."""

    group: RequestGroup
    options: dict[str, Any]  # of transformers' `generate()`
    seed: Seed
    tokens: list[int] = field(default_factory=list)  # the new ones, with any end token
    finish_reason: FinishReason | None = None
    history: Tensor | None = None  # [branches, tokens or more], as `Method.combine` takes it
    constraints: tuple[Constraint, ...] = ()


def left_padded(rows: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids and their attention mask."""
    width = max(map(len, rows))
    pads = torch.tensor([width - len(row) for row in rows], device=device)
    # Padding repeats the row's first token, so a repetition penalty sees no foreign one.
    ids = torch.tensor([row[:1] * (width - len(row)) + row for row in rows], device=device)
    return ids, torch.arange(width, device=device) >= pads[:, None]
