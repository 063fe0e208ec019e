"""Schedules, which decide the bias on the prefix at each step. They know no model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lapa2_ext.control import values

# Below these depths a boost costs fluency and brings no tone. Above them it copies words.
_TONE_DEPTHS = (0.5, 0.85)


@dataclass(frozen=True)
class Reading:
    """What one layer measured. Each tensor is float32, and broadcasts to the shape of `share`."""

    share: Tensor  # [rows, heads, queries]: the attention on the span, before this feedback
    length: Tensor  # real tokens, up to and including the query
    size: Tensor  # the span's tokens
    depth: float  # the fraction of the model's layers that lie below this one
    required: bool = False  # the caller named this layer, or the model has no other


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


def length_aware(alpha: float | Tensor, length: Tensor, size: Tensor) -> Tensor:
    return alpha * torch.log(length / size)


@dataclass(frozen=True)
class LengthAware(Schedule):
    """The paper's rule: alpha * ln(length / size)."""

    alpha: float = values.DEFAULT_ALPHA
    echo_guard: bool = False

    def __post_init__(self) -> None:
        values.number("alpha", self.alpha)

    def bias(self, length: Tensor, size: Tensor) -> Tensor:
        return length_aware(self.alpha, length, size)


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
        _check_floor(self.floor)

    def feedback(self, reading: Reading) -> Tensor:
        return (self.floor / reading.share.mean(dim=1, keepdim=True)).log().clamp(min=0)


@dataclass(frozen=True)
class HeadFloor(Schedule):
    """The default: ln(floor / p), with p the span's share in each head, kept between 0 and the
    paper's bias at `alpha`. Unless the caller names layers, it acts on the upper middle ones.

    A head that copies from the span already attends to it, and so gets no help in reciting it.
    """

    floor: float = 0.3
    alpha: float = 1.3
    echo_guard: bool = True

    def __post_init__(self) -> None:
        _check_floor(self.floor)
        if values.number("alpha", self.alpha) < 0:
            raise ValueError(f"a floor only boosts, so its alpha cannot be {self.alpha}")

    def feedback(self, reading: Reading) -> Tensor | None:
        if not (reading.required or _TONE_DEPTHS[0] <= reading.depth < _TONE_DEPTHS[1]):
            return None
        most = length_aware(self.alpha, reading.length, reading.size)
        return (self.floor / reading.share).log().minimum(most).clamp(min=0)


def _check_floor(floor: float) -> None:
    if not 0 < values.number("the floor", floor) < 1:
        raise ValueError(f"the floor must lie between 0 and 1, not {floor}")


def chosen(schedule: Schedule | None, alpha: object) -> Schedule:
    """The schedule of the rows that have no alpha."""
    if schedule is None:
        return HeadFloor()
    if not isinstance(schedule, Schedule):
        raise TypeError(f"schedule must be a Schedule, such as HeadFloor(), not {schedule!r}")
    if alpha is not None:
        raise ValueError("give alpha or a schedule, not both; the anchor has anchor_alpha")
    return schedule
