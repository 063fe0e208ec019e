"""What generation returns."""

from dataclasses import dataclass, field
from typing import Literal

from lapa2_ext.control.messages import Messages

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Result:
    """One sample. `text` and `token_ids` are the continuation alone, without the end token."""

    prompt: str | Messages
    text: str
    token_ids: list[int]
    reasoning: str = ""  # the start of a reasoning model's `text`, with its markers
    finish_reason: FinishReason = "stop"  # "length" if a limit cut the text off
    failed: list[str] = field(default_factory=list)  # the checks of `require` that it still breaks
    tries: int = 1

    @property
    def answer(self) -> str:
        """The text after the reasoning."""
        return self.text.removeprefix(self.reasoning)
