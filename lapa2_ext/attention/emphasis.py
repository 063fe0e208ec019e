"""What `RuleGain` adds to one forward pass."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from lapa2_ext.attention.rotation import Rotation


@dataclass(frozen=True)
class Emphasis:
    """For the pass's last queries, which hold all that are steered."""

    bias: Tensor  # float32 [bands, rows, 1, all queries, n], with the other spans' biases
    gain: Tensor  # float32 [bands, rows, heads or 1, last queries, n]
    distance: Tensor  # float32 [rows, 1, last queries]: by how much nearer a rule is seen
    is_near: Tensor  # bool [rows, n]: the spans that are seen so
    rotations: Mapping[int, Rotation]  # by layer; none if no row has a distance
