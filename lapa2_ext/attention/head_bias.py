"""The bias that calibrated heads add in one layer."""

from dataclasses import dataclass

from torch import Tensor

from lapa2_ext.ops import lowering


@dataclass(frozen=True)
class HeadBias:
    """The op's gates, one for each role. They read a token's value, which unlike its query or its
    key does not turn with its position."""

    weights: Tensor  # as in `Heads`
    phase: Tensor  # float32 [rows, queries, 2]: 1 under "in the prompt" or under "choosing"
    boosts: Tensor  # float32 [rows, queries, roles, n]: each span's, under its role

    def of(self, layer: int, v: Tensor, kv_len: Tensor, block_table: Tensor | None) -> Tensor:
        """[rows, heads, queries, n]. `v` is the layer's cache, in which the queries' own values
        end at `kv_len`."""
        own = lowering.values_at(v, lowering.own_slots(kv_len, self.phase.shape[1]), block_table)
        return lowering.gated_bias(own, self.weights[layer], self.phase, self.boosts)
