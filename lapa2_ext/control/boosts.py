"""The boosted spans of a batch, and their bias at each step.

A *position* counts real tokens only, while a *slot* is a column of the padded batch, and so an
index into the KV cache. The prompt's own queries are never biased.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lapa2_ext.control.schedules import Reading, Schedule, length_aware


@dataclass(frozen=True)
class Boost:
    positions: range
    alpha: float | None  # for the paper's rule. None, on a row's first span: the batch's schedule


@dataclass(frozen=True)
class Feedback:
    """A schedule's closed loop during one pass. It acts on each row's first span."""

    schedule: Schedule
    active: Tensor  # bool [rows, 1, queries]
    length: Tensor
    size: Tensor

    def of(self, queries: slice) -> "Feedback":
        return Feedback(
            self.schedule, self.active[..., queries], self.length[..., queries], self.size
        )

    def bias(self, share: Tensor, depth: float, required: bool) -> Tensor | None:
        length, size, active = (x.to(share.device) for x in (self.length, self.size, self.active))
        bias = self.schedule.feedback(Reading(share, length, size, depth, required))
        return None if bias is None else bias.where(active, 0)


@dataclass(frozen=True)
class Boosts:
    """A row with fewer boosts than the others is filled up with empty spans."""

    spans: Tensor  # int32 [rows, n, 2], in slots
    alpha: Tensor  # float32 [rows, n]
    size: Tensor  # float32 [rows, n]
    scheduled: Tensor  # bool [rows, n]
    prompt_length: Tensor  # int64 [rows]; never half precision, in which 4111 is 4096
    schedule: Schedule | None  # None if no row uses one

    @classmethod
    def of(
        cls, rows: Sequence[Sequence[Boost]], real: Tensor, schedule: Schedule | None = None
    ) -> "Boosts":
        """`real` is bool [rows, slots]: False on the prompt's padding, wherever that lies."""
        rows = [[boost for boost in row if boost.alpha != 0] for row in rows]
        n = max(map(len, rows))
        table = []  # first slot, slot after the last, size, alpha, scheduled
        for row, flags in zip(rows, real.tolist(), strict=True):
            slots = [slot for slot, is_real in enumerate(flags) if is_real]
            for boost in row:
                own = slots[boost.positions.start : boost.positions.stop]
                table.append((own[0], own[-1] + 1, len(own), boost.alpha or 0, boost.alpha is None))
            table += [(0, 0, 1, 0, False)] * (n - len(row))
        columns = torch.tensor(table, dtype=torch.float64, device="cpu").view(len(rows), n, 5)
        return cls(
            spans=columns[..., :2].int().to(real.device),
            alpha=columns[..., 3].float().to(real.device),
            size=columns[..., 2].float().to(real.device),
            scheduled=columns[..., 4].bool().to(real.device),
            prompt_length=real.sum(dim=1),
            schedule=schedule if columns[..., 4].any() else None,
        )

    @property
    def idle(self) -> bool:
        """Whether every bias is 0 for ever."""
        return self.spans.shape[1] == 0

    def repeat(self, copies: int) -> "Boosts":
        """Each row several times over, as for beams or samples."""
        tensors = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        repeated = {name: x.repeat_interleave(copies, dim=0) for name, x in tensors.items()}
        return dataclasses.replace(self, **repeated)  # type: ignore[arg-type]

    def bias(self, generated: Tensor) -> Tensor:
        """float32 [rows, queries, n]. Query i is new token number `generated[i]`, counted from 1;
        the prompt's own queries have 0 or less."""
        length, size = self._length(generated).mT, self.size[:, None]
        bias = length_aware(self.alpha[:, None], length, size)
        if self.schedule is not None:
            bias = self.schedule.bias(length, size).float().where(self.scheduled[:, None], bias)
        return bias.where(generated[:, None] > 0, 0)

    def feedback(self, generated: Tensor) -> Feedback | None:
        if self.schedule is None or type(self.schedule).feedback is Schedule.feedback:
            return None
        active = self.scheduled[:, :1, None] & (generated > 0)
        return Feedback(self.schedule, active, self._length(generated), self.size[:, :1, None])

    def _length(self, generated: Tensor) -> Tensor:
        return (self.prompt_length[:, None, None] + generated).float()
