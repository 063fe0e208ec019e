"""Calibrated heads: what `lapa2 calibrate` learns about a model."""

import functools
import hashlib
from dataclasses import dataclass, field
from enum import IntEnum

from torch import Tensor

from lapa2_ext.control.soft import Origin


class Role(IntEnum):
    RULE = 0  # a system message or a named span
    HISTORY = 1  # a chat's earlier turns, whose style the model would copy
    QUESTION = 2  # the user's last message, from which a boosted rule would distract


@dataclass(frozen=True, eq=False)
class Heads:
    """A head's bias on a span is a linear function of the querying token's own value vector.

    `weights` is float32 [layers, heads, roles, value size + 2]. The last two are the constants for
    the prompt's queries and for those that choose a token.
    """

    origin: Origin
    weights: Tensor = field(repr=False)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.weights.numpy().tobytes()).hexdigest()[:16]
