"""The prefix methods. Each names its branches and combines their logits, and sees nothing else."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lapa2_ext.control import values
from lapa2_ext.control.schedules import HeadFloor, LengthAware, Schedule
from lapa2_ext.control.soft import Prefix, SoftPrefix


class Method(ABC):
    """Subclass this for a method of your own. LaPA² boosts each branch on its own prefix."""

    reference_joint: ClassVar[str] = ""  # between prefix and prompt, in the authors' code
    default_schedule: ClassVar[Schedule] = HeadFloor()  # for its prefixes

    @abstractmethod
    def branches(self) -> Sequence[Prefix | None]:
        """Each branch's prefix: a text, a soft prefix, or None for none."""

    def combine(self, logits: Tensor, history: Tensor) -> Tensor:
        """The scores of the next token, [rows, vocabulary]. By default, the only branch's.

        Args:
            logits: float32 [branches, rows, vocabulary].
            history: float32 [branches, rows, new tokens so far]: the log-probability that each
                branch gave to each token that was chosen.
        """
        return logits[0]


@dataclass(frozen=True)
class Prompt(Method):
    """A text before the prompt. It is NegPrompt if the text says what to avoid."""

    prefix: str | None = None

    def __post_init__(self) -> None:
        values.text("prefix", self.prefix)

    def branches(self) -> Sequence[Prefix | None]:
        return [self.prefix]


@dataclass(frozen=True)
class PrefixTuning(Method):
    """One soft prefix (Li and Liang 2021)."""

    prefix: SoftPrefix
    _contrastive: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not isinstance(self.prefix, SoftPrefix):
            raise ValueError(
                f"{type(self).__name__} needs one soft prefix, such as "
                f"load_prefixes(path)[label], not {self.prefix!r}"
            )
        if self.prefix.contrastive != self._contrastive:
            how = "with" if self.prefix.contrastive else "without"
            message = f"the prefix {self.prefix.label!r} was trained {how} the contrastive loss"
            warnings.warn(message, stacklevel=3)

    def branches(self) -> Sequence[Prefix | None]:
        return [self.prefix]


class Contrastive(PrefixTuning):
    """One soft prefix that was trained against the other labels' (Qian et al. 2022)."""

    _contrastive = True


@dataclass(frozen=True)
class PreAdd(Method):
    """PREADD (Pei et al. 2023): z_base + strength * (z_prefix - z_base), on logits.

    A negative strength steers away from the prefix.
    """

    prefix: Prefix
    strength: float = 2.0
    # The method multiplies whatever a bias does, and under a floor its texts decay into headings.
    default_schedule = LengthAware(0.25, echo_guard=None)

    def __post_init__(self) -> None:
        _require_one(self.prefix)
        values.number("strength", self.strength)

    def branches(self) -> Sequence[Prefix | None]:
        return [None, self.prefix]

    def combine(self, logits: Tensor, history: Tensor) -> Tensor:
        base, prefixed = logits.unbind()
        return base + self.strength * (prefixed - base)


@dataclass(frozen=True)
class Air(Method):
    """Air-Decoding (Zhong et al. 2023): ln p_base + strength * ln(Q_prefix / sum of all Q).

    An attribute's Q is the product of -1 / ln p over the tokens so far and the candidate.
    """

    prefix: Prefix
    against: Prefix | Sequence[Prefix]
    strength: float = 140.0

    def __post_init__(self) -> None:
        _require_one(self.prefix)
        if not _several("against", self.against):
            raise ValueError("Air needs at least one rival prefix in `against`")
        values.number("strength", self.strength)

    def branches(self) -> Sequence[Prefix | None]:
        return [None, self.prefix, *_several("against", self.against)]

    def combine(self, logits: Tensor, history: Tensor) -> Tensor:
        log_p = logits.log_softmax(dim=2)
        past = self._log_odds(history[1:].clone()).sum(dim=2, keepdim=True)
        rivals = self._log_odds(log_p[1:]).add_(past)
        odds = rivals[0] if len(rivals) == 1 else rivals.logsumexp(dim=0)
        return log_p[0].sub_(torch.nn.functional.softplus(odds), alpha=self.strength)

    @staticmethod
    def _log_odds(log_p: Tensor) -> Tensor:
        """Each rival's ln(q / the prefix's q). In place: these are a step's largest tensors."""
        log_p.clamp_(-1e30, -torch.finfo(log_p.dtype).eps / 2)  # keeps p away from 0 and from 1
        return log_p[1:].div_(log_p[0]).log_().neg_()


@dataclass(frozen=True)
class Palette(Method):
    """Palette (Yang et al. 2025), which mixes wanted and unwanted attributes.

    With each attribute's sign f and weight s, k = 2 + 1/e and g(x) = (1 + 1/sigmoid(x)) ln x:

        (ln p_base + sum f s g(p)) / (1 + k sum s)  +  0.05 * mean(f g(1 - p)) / k

    The paper's second term has weights of its own, which are all equal and so cancel.
    `weights` lists those of `prefixes` and then those of `against`. Each is 1 by default.
    """

    prefixes: Prefix | Sequence[Prefix] = ()
    against: Prefix | Sequence[Prefix] = ()
    weights: Sequence[float] | None = None
    reference_joint = " "

    def __post_init__(self) -> None:
        count = len(self.branches()) - 1
        if not count:
            raise ValueError("Palette needs at least one prefix")
        if self.weights is not None and len(self.weights) != count:
            raise ValueError(f"Palette has {len(self.weights)} weights for {count} prefixes")
        if any(values.number("a weight", weight) < 0 for weight in self.weights or ()):
            raise ValueError("a weight cannot be negative; give that prefix as a rival instead")

    def branches(self) -> Sequence[Prefix | None]:
        return [None, *_several("prefixes", self.prefixes), *_several("against", self.against)]

    def combine(self, logits: Tensor, history: Tensor) -> Tensor:
        def g(x: Tensor) -> Tensor:
            x = x.clamp(min=1e-10)
            return (1 + 1 / x.sigmoid()) * x.log()

        base, *attributes = logits.log_softmax(dim=2).unbind()
        weights, k = self.weights or [1.0] * len(attributes), 2 + 1 / math.e
        wanted = len(_several("prefixes", self.prefixes))
        main, complement = base.clamp(min=math.log(1e-10)), torch.zeros_like(base)
        for index, (log_p, weight) in enumerate(zip(attributes, weights, strict=True)):
            sign = 1 if index < wanted else -1
            main += sign * weight * g(log_p.exp())
            complement += sign * g(-log_p.expm1())
        return main / (1 + k * sum(weights)) + 0.05 * complement / (k * len(attributes))


def checked_branches(method: Method) -> tuple[Prefix | None, ...]:
    """For any method, a user's included."""
    if not isinstance(method, Method):
        raise TypeError(
            f"method must be a Method, such as PreAdd('Very positive:'), not {method!r}"
        )
    name, branches = type(method).__name__, method.branches()
    if isinstance(branches, str) or not isinstance(branches, Sequence) or not branches:
        raise ValueError(f"{name}.branches() must return a list of prefixes, not {branches!r}")
    if len(branches) > 1 and not combines(method):
        raise ValueError(f"{name} has {len(branches)} branches, but no combine()")
    for prefix in branches:
        if prefix is not None:
            _require_one(prefix, f"a branch of {name}")
    return tuple(branches)


def combines(method: Method) -> bool:
    return type(method).combine is not Method.combine


def _require_one(prefix: object, name: str = "prefix") -> None:
    if not (isinstance(prefix, SoftPrefix) or (isinstance(prefix, str) and prefix.strip())):
        raise ValueError(
            f"{name} must be a soft prefix or a text that is not empty, not {prefix!r}"
        )


def _several(name: str, given: Prefix | Sequence[Prefix]) -> list[Prefix]:
    prefixes = [given] if isinstance(given, str) or not isinstance(given, Sequence) else list(given)
    for prefix in prefixes:
        _require_one(prefix, name)
    return prefixes
