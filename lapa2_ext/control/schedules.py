"""Schedules, which decide the bias on a span at each step. They know no model."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lapa2_ext.checks.texts import nearest
from lapa2_ext.control import rule_gain, values
from lapa2_ext.control.heads import Heads, Role
from lapa2_ext.control.rule_gain import Gain, Turns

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
    """A schedule as numbers, so that one formula serves a batch whose every row has its own."""

    constant: float = 0.0  # these three are the arguments of `open_bias`
    alpha: float = 0.0
    dilution: float = 1e9
    floor: float = 0.0  # these two are those of `HeadFloor`
    floor_alpha: float = 0.0


class Lowered(NamedTuple):
    """A schedule as a pass runs it: numbers for the formula and the op, and functions for all that
    the numbers cannot express."""

    terms: Terms
    bias: Callable[[Tensor, Tensor], Tensor] | None
    feedback: Callable[[Reading], Tensor | None] | None  # the op can run it if there is a floor


def open_bias(
    length: Tensor,
    size: Tensor,
    alpha: float | Tensor,
    constant: float | Tensor = 0.0,
    dilution: float | Tensor = 1e9,
) -> Tensor:
    """The paper's alpha * ln(length / size), with a limit on that ratio, plus a constant."""
    return constant + alpha * torch.log(length.minimum(size * dilution).clamp(min=1) / size)


class Schedule:
    """Subclass this, and override `bias`, `feedback` or both.

    They run inside the compiled step: use tensor operations, keep no state, and read no value back.
    """

    # Whether to stop the model from reciting the span's opening. None does so only for a label.
    echo_guard: bool | None = False
    # Whether to bias the prompt's own queries too, from the span's end on.
    prefill: bool = False

    def __init__(self, *, prefill: bool | None = None) -> None:
        if prefill is not None:
            self.prefill = values.flag("prefill", prefill)

    def __post_init__(self) -> None:
        values.flag("prefill", self.prefill)
        values.optional_flag("echo_guard", self.echo_guard)

    def as_terms(self) -> Terms:
        return Terms()

    def bias(self, length: Tensor, size: Tensor) -> Tensor:
        """The bias of all layers, from lengths alone. The arguments are as in `Reading`."""
        terms = self.as_terms()
        return open_bias(length, size, terms.alpha, terms.constant, terms.dilution)

    def feedback(self, reading: Reading) -> Tensor | None:
        """A further bias for this layer, which broadcasts to the shape of the share; or None."""
        terms = self.as_terms()
        if not (terms.floor and carries_tone(reading.depth, reading.required)):
            return None
        most = open_bias(reading.length, reading.size, terms.floor_alpha)
        return (terms.floor / reading.share).log().minimum(most).clamp(min=0)

    def lowered(self) -> Lowered:
        """A method that a subclass overrides takes the place of its terms."""
        terms, bias, feedback = self.as_terms(), None, None
        if type(self).bias is not Schedule.bias:
            terms, bias = Terms(floor=terms.floor, floor_alpha=terms.floor_alpha), self.bias
        if type(self).feedback is not Schedule.feedback:
            terms, feedback = terms._replace(floor=0.0), self.feedback
        return Lowered(terms, bias, self.feedback if terms.floor else feedback)

    def acts_at(self, depth: float, required: bool) -> bool:
        """False spares a layer the measuring of shares, if `feedback` is known to give None."""
        return not self.lowered().terms.floor or carries_tone(depth, required)

    def gain_for(self, span: range, turns: Turns) -> Gain | None:
        """The gain on the values of a span at these positions."""
        return None

    def calibration_by(self, heads: Heads) -> tuple[Heads, Role] | None:
        """How calibrated heads add to its bias."""
        return None

    def for_suppressing(self) -> "Schedule":
        """The schedule to use under a negative boost."""
        return self


@dataclass(frozen=True)
class LengthAware(Schedule):
    """The paper's rule: alpha * ln(length / size)."""

    alpha: float = values.DEFAULT_ALPHA
    echo_guard: bool | None = False
    _: KW_ONLY
    prefill: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        values.number("alpha", self.alpha)

    def as_terms(self) -> Terms:
        return Terms(alpha=self.alpha)


@dataclass(frozen=True)
class Constant(Schedule):
    """The same bias at every length. With `prefill`, this is InstABoost."""

    value: float
    echo_guard: bool | None = False
    _: KW_ONLY
    prefill: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        values.number("the bias", self.value)

    def as_terms(self) -> Terms:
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
        super().__post_init__()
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
        super().__post_init__()
        _check_floor(self.floor)
        if values.number("alpha", self.alpha) < 0:
            raise ValueError(f"a floor only boosts, so its alpha cannot be {self.alpha}")

    def as_terms(self) -> Terms:
        return Terms(floor=self.floor, floor_alpha=self.alpha)


@dataclass(frozen=True)
class RuleBias(LengthAware):
    """The paper's rule, in the prefill too, up to a limit. Calibrated heads add to its bias."""

    echo_guard: bool | None = None
    _: KW_ONLY
    prefill: bool = True

    def as_terms(self) -> Terms:
        return Terms(alpha=self.alpha, dilution=_MOST_DILUTION)

    def calibration_by(self, heads: Heads) -> tuple[Heads, Role]:
        return heads, Role.RULE


@dataclass(frozen=True)
class RuleGain(Schedule):
    """The default for a system message or a named span. From the prompt's last tokens on, it
    amplifies the span's values, and lets the model see the span as if no earlier turn lay between.

    Its one setting is the span's `boost`. control/rule_gain.py has the formula.
    """

    echo_guard: bool | None = None
    _: KW_ONLY
    prefill: bool = True

    def gain_for(self, span: range, turns: Turns) -> Gain:
        return rule_gain.gain_for(span, turns)

    def for_suppressing(self) -> Schedule:
        """A low gain would leave the span its attention."""
        return RuleBias(prefill=self.prefill)


_BY_NAME = {
    x.__name__: x for x in (LengthAware, Constant, HeadFloor, ShareFloor, RuleGain, RuleBias)
}


def schedule_from(given: Any) -> Schedule:
    """A schedule, its name, or a mapping with that name and the arguments of its class.

    Stored results lack a newer argument, so its default must be the behaviour before it.
    """
    if isinstance(given, Schedule):
        return given
    if not isinstance(given, str | Mapping):
        raise TypeError(f"schedule must be a Schedule, such as HeadFloor(), not {given!r}")
    arguments = {"name": given} if isinstance(given, str) else dict(given)
    if (kind := _BY_NAME.get(name := str(arguments.pop("name", None)))) is None:
        known = ", ".join(_BY_NAME)
        wrong = f"{reprlib.repr(name)}{nearest(name, _BY_NAME)}"
        raise ValueError(f"a schedule's name must be one of {known}, not {wrong}")
    arguments = values.arguments(name, arguments, [field.name for field in fields(kind)])
    if kind is Constant and "value" not in arguments:
        raise ValueError("Constant needs a value")
    schedule: Schedule = kind(**arguments)
    return schedule


def is_built_in(schedule: Schedule) -> bool:
    """Then equal ones act alike, and feedback never lowers a span's share."""
    return type(schedule) in _BY_NAME.values()


def schedule_to_json(schedule: Schedule) -> dict[str, Any]:
    if not is_built_in(schedule):
        raise ValueError(f"{type(schedule).__name__} is not built in, so JSON cannot hold it")
    return {"name": type(schedule).__name__, **vars(schedule)}


def carries_tone(depth: float, required: bool) -> bool:
    return required or _TONE_DEPTHS[0] <= depth < _TONE_DEPTHS[1]


def stand_in_among(layers: Sequence[int], total: int) -> int | None:
    """If none of these layers carries tone, the one that comes nearest."""
    if any(carries_tone(layer / total, False) for layer in layers):
        return None
    return min(layers, key=lambda x: abs(x / total - sum(_TONE_DEPTHS) / 2), default=None)


def _check_floor(floor: float) -> None:
    if not 0 < values.number("the floor", floor) < 1:
        raise ValueError(f"the floor must lie between 0 and 1, not {floor}")
