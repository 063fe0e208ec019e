"""Recording the attention share of a prefix while a schedule acts on it."""

import torch
from torch import Tensor

from lapa2_ext.control.schedules import Reading, Schedule
from lapa2_ext.ops.inputs import MAX_FLOOR_BIAS


class Watcher:
    """Sums the biased share by length, over rows, layers and heads.

    The shares of a row's spans are added up, which is exact if they have one schedule and do not
    overlap.
    """

    def __init__(self, longest: int, device: torch.device) -> None:
        self._sums = torch.zeros(longest + 1, 3, device=device)  # of 1, the share and the size
        self._watched: dict[Schedule, Schedule] = {}

    def watching(self, schedule: Schedule) -> Schedule:
        """One that acts as `schedule` does, and reports here."""
        return self._watched.setdefault(schedule, _Watched(schedule, self._sums))

    def curve(self) -> tuple[list[int], list[float], float]:
        """The lengths that occurred, the mean share at each, and the span's mean size."""
        counts, shares, sizes = self._sums.cpu().unbind(dim=1)
        (lengths,) = counts.nonzero(as_tuple=True)
        return (
            lengths.tolist(),
            (shares / counts)[lengths].tolist(),
            float(sizes.sum() / counts.sum()),
        )


class _Watched(Schedule):
    def __init__(self, schedule: Schedule, sums: Tensor) -> None:
        self._schedule, self._sums = schedule, sums
        self.echo_guard, self.prefill = schedule.echo_guard, schedule.prefill
        vars(self).update(gain_for=schedule.gain_for, calibration_by=schedule.calibration_by)

    def bias(self, length: Tensor, size: Tensor) -> Tensor:
        return self._schedule.bias(length, size)

    def feedback(self, reading: Reading) -> Tensor | None:
        share, bias = reading.share, self._schedule.feedback(reading)
        raised = share
        if bias is not None:
            raised = share * (bias * reading.boost).clamp(-MAX_FLOOR_BIAS, MAX_FLOOR_BIAS).exp()
        active = torch.as_tensor(reading.boost != 0)

        def total(x: Tensor) -> Tensor:
            return torch.unflatten(x.where(active, 0), 0, (-1, reading.spans)).sum(dim=1)

        share = (total(raised) / (1 + total(raised - share))).mean(dim=1, keepdim=True)
        size = total(reading.size)
        terms = torch.stack([size.sign(), share, size], dim=3)
        lengths = reading.length[:: reading.spans].flatten().long().to(self._sums.device)
        self._sums.index_add_(0, lengths, terms.view(-1, 3).to(self._sums.device))
        return bias


def predicted_share(length: float, size: float, alpha: float) -> float:
    """The paper's, for equal logits."""
    raised: float = size * (length / size) ** alpha
    return raised / (raised + length - size)
