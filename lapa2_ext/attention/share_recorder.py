"""Measuring parts of a text in a pass, or hiding them. The parts are a row's last spans, and have
no bias of their own."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

UNSEEN = -1e4  # finite, for a query that has nothing else to see


class LayerReading(NamedTuple):
    """Means over the heads. The steering's are also means over the queries."""

    shares: Tensor  # [queries, parts]
    bias: Tensor  # [the other spans]
    log_gain: Tensor  # the same


@dataclass(frozen=True)
class ShareRecorder:
    """For a pass of one row that is no decode step."""

    parts: int
    queries: int = 0  # the pass's last ones, which are measured
    hides: bool = False  # from every query, in every layer
    readings: list[LayerReading] = field(default_factory=list)

    def adjusted(self, bias: Tensor) -> Tensor:
        if not self.hides:
            return bias
        return torch.cat([bias[..., : -self.parts], bias[..., -self.parts :] + UNSEEN], dim=3)

    def read(self, share: Tensor, bias: Tensor, gain: Tensor | None) -> None:
        """Each is [1, heads or 1, queries, spans]. Queries before those of `gain` have none."""
        if not self.queries:
            return
        last, others = slice(-self.queries, None), slice(-self.parts)
        mean_bias = bias[0, :, last, others].mean(dim=(0, 1))
        log_gain = torch.zeros_like(mean_bias)
        if gain is not None:
            log_gain = gain[0, :, last, others].log().mean(dim=0).sum(dim=0) / self.queries
        shares = share[0, :, last, -self.parts :].mean(dim=0)
        self.readings.append(LayerReading(shares.cpu(), mean_bias.cpu(), log_gain.cpu()))
