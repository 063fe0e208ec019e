"""Schedules, which decide the bias on a span at each step. They know no model."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lapa2_ext.control import values

# Below these depths a boost costs fluency and brings no tone. Above them it copies words.
_TONE_DEPTHS = (0.5, 0.85)
# Heads do not spread their attention evenly, so a bias that grew for ever would overshoot.
_MOST_DILUTION = 16


@dataclass(frozen=True)
class Reading:
    """What one layer measured. Each tensor is float32, and broadcasts to the shape of `share`."""

    share: Tensor  # [rows, heads, queries]: the attention on the span, before this feedback
    length: Tensor  # real tokens, up to and including the query
    size: Tensor  # the span's tokens
    depth: float  # the fraction of the model's layers that lie below this one
    required: bool = False  # the caller named this layer, or the default has no other
    boost: Tensor | float = 1.0  # what the result is multiplied by; 0 where a query is unbiased
    spans: int = 1  # a request with several spans is so many rows here, one after the other


class Terms(NamedTuple):
    """A built-in schedule as numbers, for a batch whose every row has its own. The bias is
    constant + alpha * ln(min(length / size, dilution)), and a floor is as in `HeadFloor`."""

    constant: float = 0.0
    alpha: float = 0.0
    dilution: float = 1e9
    floor: float = 0.0
    floor_alpha: float = 0.0


class Schedule:
    """Subclass this, and override either method or both.

    They run inside the compiled step: use tensor operations, keep no state, and read no value back.
    """

    # Whether to stop the model from reciting the span's opening. None does so only for a label.
    echo_guard: bool | None = False
    # Whether to bias the prompt's own queries too, from the span's end on.
    prefill: bool = False
    _has_gain = False  # its spans get the formula of `RuleGain`
    _takes_heads = False

    def __init__(self, *, prefill: bool | None = None) -> None:
        if prefill is not None:
            self.prefill = values.flag("prefill", prefill)

    def bias(self, length: Tensor, size: Tensor) -> Tensor:
        """The bias of all layers, from lengths alone. The arguments are as in `Reading`."""
        return torch.zeros_like(length)

    def feedback(self, reading: Reading) -> Tensor | None:
        """A further bias for this layer, which broadcasts to the shape of the share; or None."""
        return None

    @property
    def _has_bias(self) -> bool:
        return type(self).bias is not Schedule.bias

    @property
    def _has_feedback(self) -> bool:
        return type(self).feedback is not Schedule.feedback

    def _acts_at(self, depth: float, required: bool) -> bool:
        """False spares a layer the measuring of shares, if `feedback` is known to give None."""
        return True

    def _terms(self) -> Terms:
        raise ValueError(f"{type(self).__name__} cannot run in vLLM")


def length_aware(alpha: float | Tensor, length: Tensor, size: Tensor) -> Tensor:
    return alpha * torch.log(length / size)


@dataclass(frozen=True)
class LengthAware(Schedule):
    """The paper's rule: alpha * ln(length / size)."""

    alpha: float = values.DEFAULT_ALPHA
    echo_guard: bool | None = False
    _: KW_ONLY
    prefill: bool = False

    def __post_init__(self) -> None:
        values.flag("prefill", self.prefill)
        values.number("alpha", self.alpha)

    def bias(self, length: Tensor, size: Tensor) -> Tensor:
        return length_aware(self.alpha, length, size)

    def _terms(self) -> Terms:
        return Terms(alpha=self.alpha)


@dataclass(frozen=True)
class Constant(Schedule):
    """The same bias at every length. With `prefill`, this is InstABoost."""

    value: float
    echo_guard: bool | None = False
    _: KW_ONLY
    prefill: bool = False

    def __post_init__(self) -> None:
        values.flag("prefill", self.prefill)
        values.number("the bias", self.value)

    def bias(self, length: Tensor, size: Tensor) -> Tensor:
        return torch.full_like(length, self.value)

    def _terms(self) -> Terms:
        return Terms(constant=self.value)


@dataclass(frozen=True)
class ShareFloor(Schedule):
    """max(0, ln(floor / p)), with p the span's share in this layer, as a mean over the heads.

    With `prefill`, this is SpotLight.
    """

    floor: float = 0.1
    echo_guard: bool | None = None
    _: KW_ONLY
    prefill: bool = False

    def __post_init__(self) -> None:
        values.flag("prefill", self.prefill)
        _check_floor(self.floor)

    def feedback(self, reading: Reading) -> Tensor:
        return (self.floor / reading.share.mean(dim=1, keepdim=True)).log().clamp(min=0)


@dataclass(frozen=True)
class HeadFloor(Schedule):
    """The default for a prefix: ln(floor / p), with p the span's share in each head, kept between 0
    and the paper's bias at `alpha`. Unless layers are named, it acts on the upper middle ones.

    A head that copies from the span already attends to it, and so gets no help in reciting it.
    """

    floor: float = 0.3
    alpha: float = 1.3
    echo_guard: bool | None = None
    _: KW_ONLY
    prefill: bool = False

    def __post_init__(self) -> None:
        values.flag("prefill", self.prefill)
        _check_floor(self.floor)
        if values.number("alpha", self.alpha) < 0:
            raise ValueError(f"a floor only boosts, so its alpha cannot be {self.alpha}")

    def feedback(self, reading: Reading) -> Tensor | None:
        if not _carries_tone(reading.depth, reading.required):
            return None
        most = self._most(reading.length, reading.size)
        return (self.floor / reading.share).log().minimum(most).clamp(min=0)

    def _terms(self) -> Terms:
        return Terms(floor=self.floor, floor_alpha=self.alpha)

    def _most(self, length: Tensor, size: Tensor) -> Tensor:
        return length_aware(self.alpha, length, size)

    def _acts_at(self, depth: float, required: bool) -> bool:
        return type(self).feedback is not HeadFloor.feedback or _carries_tone(depth, required)


@dataclass(frozen=True)
class RuleBias(Schedule):
    """The paper's rule, in the prefill too, up to a limit. Calibrated heads add to its bias."""

    alpha: float = values.DEFAULT_ALPHA
    echo_guard: bool | None = None
    prefill = True
    _takes_heads = True

    def bias(self, length: Tensor, size: Tensor) -> Tensor:
        return length_aware(self.alpha, length.minimum(size * _MOST_DILUTION), size)

    def _terms(self) -> Terms:
        return Terms(alpha=self.alpha, dilution=_MOST_DILUTION)


@dataclass(frozen=True)
class RuleGain(Schedule):
    """The default for a system message or a named span. It amplifies the span's values, lets the
    model see the span as if no earlier turn lay between, and damps the manner of those turns.

    Its one setting is the span's `boost`. control/rule_gain.py has the formula.
    """

    echo_guard: bool | None = None
    prefill = True
    _has_gain = True

    def _terms(self) -> Terms:
        return Terms()


FLOORS = (ShareFloor, HeadFloor)
BUILT_IN = (LengthAware, Constant, RuleBias, RuleGain, *FLOORS)


def _carries_tone(depth: float, required: bool) -> bool:
    return required or _TONE_DEPTHS[0] <= depth < _TONE_DEPTHS[1]


def stand_in_among(layers: Sequence[int], total: int) -> int | None:
    """If none of these layers carries tone, the one that comes nearest."""
    if any(_carries_tone(layer / total, False) for layer in layers):
        return None
    return min(layers, key=lambda x: abs(x / total - sum(_TONE_DEPTHS) / 2), default=None)


def _check_floor(floor: float) -> None:
    if not 0 < values.number("the floor", floor) < 1:
        raise ValueError(f"the floor must lie between 0 and 1, not {floor}")


def require_schedule(schedule: object) -> None:
    if not isinstance(schedule, Schedule):
        raise TypeError(f"schedule must be a Schedule, such as HeadFloor(), not {schedule!r}")
