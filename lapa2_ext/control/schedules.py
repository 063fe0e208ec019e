"""Schedules, which decide the bias on the prefix at each step. They know no model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lapa2_ext.control import values


@dataclass(frozen=True)
class Reading:
    """What one layer measured. Each tensor is float32, and broadcasts to the shape of `share`."""

    share: Tensor  # [rows, heads, queries]: the attention on the span, before this feedback
    length: Tensor  # real tokens, up to and including the query
    size: Tensor  # the span's tokens
    depth: float  # the fraction of the model's layers that lie below this one


class Schedule:
    """Subclass this, and override either method or both.

    They run inside the compiled step: use tensor operations, keep no state, and read no value back.
    """

    echo_guard: bool = False  # whether to stop the model from reciting the span's opening

    def bias(self, length: Tensor, size: Tensor) -> Tensor:
        """The bias of all layers, from lengths alone. The arguments are as in `Reading`."""
        return torch.zeros_like(length)

    def feedback(self, reading: Reading) -> Tensor | None:
        """A further bias for this layer, which broadcasts to the shape of the share; or None."""
        return None


@dataclass(frozen=True)
class LengthAware(Schedule):
    """The paper's rule: alpha * ln(length / size)."""

    alpha: float = values.DEFAULT_ALPHA
    echo_guard: bool = False

    def __post_init__(self) -> None:
        values.number("alpha", self.alpha)

    def bias(self, length: Tensor, size: Tensor) -> Tensor:
        return self.alpha * torch.log(length / size)


@dataclass(frozen=True)
class Constant(Schedule):
    """The same bias at every length."""

    value: float
    echo_guard: bool = False

    def __post_init__(self) -> None:
        values.number("the bias", self.value)

    def bias(self, length: Tensor, size: Tensor) -> Tensor:
        return torch.full_like(length, self.value)


@dataclass(frozen=True)
class ShareFloor(Schedule):
    """max(0, ln(floor / p)), with p the span's share in this layer, as a mean over the heads.

    This is SpotLight's rule, applied while decoding.
    """

    floor: float = 0.1
    echo_guard: bool = True

    def __post_init__(self) -> None:
        if not 0 < values.number("the floor", self.floor) < 1:
            raise ValueError(f"the floor must lie between 0 and 1, not {self.floor}")

    def feedback(self, reading: Reading) -> Tensor:
        return (self.floor / reading.share.mean(dim=1, keepdim=True)).log().clamp(min=0)


def chosen(schedule: Schedule | None, alpha: object) -> Schedule:
    """The schedule of the rows that have no alpha."""
    if schedule is None:
        return ShareFloor()
    if not isinstance(schedule, Schedule):
        raise TypeError(f"schedule must be a Schedule, such as ShareFloor(), not {schedule!r}")
    if alpha is not None:
        raise ValueError("give alpha or a schedule, not both; the anchor has anchor_alpha")
    return schedule
