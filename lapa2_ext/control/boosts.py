"""LaPA² (Yang et al.): past the prompt, a span of n tokens gets the bias alpha * ln(l / n).

l counts the real tokens up to and including the query. A *position* counts real tokens only,
while a *slot* is a column of the padded batch, and so an index into the KV cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Boost:
    positions: range
    alpha: float


@dataclass(frozen=True)
class Boosts:
    """The boosts of a batch. A row with fewer than the others is filled up with empty spans."""

    spans: Tensor  # int32 [rows, n, 2], in slots
    alpha: Tensor  # float32 [rows, n]
    size: Tensor  # float32 [rows, n]
    prompt_length: Tensor  # int64 [rows]; never half precision, in which 4111 is 4096

    @classmethod
    def of(cls, rows: Sequence[Sequence[Boost]], real: Tensor) -> "Boosts":
        """`real` is bool [rows, slots]: False on the prompt's padding, wherever that lies."""
        rows = [[boost for boost in row if boost.alpha] for row in rows]
        n = max(map(len, rows))
        table = []  # first slot, slot after the last, size, alpha
        for row, flags in zip(rows, real.tolist(), strict=True):
            slots = [slot for slot, is_real in enumerate(flags) if is_real]
            for boost in row:
                own = slots[boost.positions.start : boost.positions.stop]
                table.append((own[0], own[-1] + 1, len(own), boost.alpha))
            table += [(0, 0, 1, 0.0)] * (n - len(row))
        columns = torch.tensor(table, dtype=torch.float64, device="cpu").view(len(rows), n, 4)
        return cls(
            spans=columns[..., :2].int().to(real.device),
            alpha=columns[..., 3].float().to(real.device),
            size=columns[..., 2].float().to(real.device),
            prompt_length=real.sum(dim=1),
        )

    @property
    def idle(self) -> bool:
        """Whether every bias is 0 for ever."""
        return self.spans.shape[1] == 0

    def repeat(self, copies: int) -> "Boosts":
        """Each row several times over, as for beams or samples."""
        return Boosts(*(field.repeat_interleave(copies, dim=0) for field in vars(self).values()))

    def bias(self, generated: Tensor) -> Tensor:
        """float32 [rows, queries, n]. Query i is new token number `generated[i]`, counted from 1;
        the prompt's own queries have 0 or less."""
        length = self.prompt_length[:, None, None] + generated[:, None]
        bias = self.alpha[:, None] * torch.log(length / self.size[:, None])
        return bias.where(generated[:, None] > 0, 0)
