"""What `explain` measured of one part of the prompt."""

import statistics
from dataclasses import dataclass
from typing import NamedTuple


class ByLayer(NamedTuple):
    """Each layer's number is a mean over its heads, the part's tokens and the reply."""

    mean: float  # for a gain, the geometric one
    least: float
    most: float

    def written(self, form: str) -> str:
        return " to ".join(dict.fromkeys(format(x, form) for x in (self.least, self.most)))


@dataclass(frozen=True)
class PromptPart:
    """A sentence of the system message or prefix, a named span, or another message."""

    text: str
    role: str  # its message's, or else "span", "prefix" or "prompt"
    positions: tuple[int, int]  # half-open, in tokens
    shares: list[float]  # of the query that chose each token, as a mean over layers and heads
    plain_shares: list[float]  # the same along the same reply, without steering
    effect: float  # by how much the reply's log-probability falls when no query can see it
    effects: list[float]  # the same for each token
    bias: ByLayer  # on its attention logits
    gain: ByLayer  # on its values
    nearer: int  # its RoPE position shift, in tokens

    @property
    def share(self) -> float:
        return statistics.fmean(self.shares)

    @property
    def plain_share(self) -> float:
        return statistics.fmean(self.plain_shares)

    @property
    def steering(self) -> str:
        words = [f"gain {self.gain.written('.2f')}"] * (self.gain != (1, 1, 1))
        words += [f"bias {self.bias.written('+z.2f')}"] * any(self.bias)
        return ", ".join(words + [f"{self.nearer} tokens nearer"] * bool(self.nearer)) or "none"
