"""The bias that calibrated heads add in one layer."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class HeadBias:
    weights: Tensor  # as in `Heads`
    phase: Tensor  # float32 [rows, 1, queries, 2]: 1 under "in the prompt" or under "choosing"
    boosts: Tensor  # float32 [rows, 1, queries, roles, n]: each span's, under its role

    def of(self, layer: int, v: Tensor, kv_len: Tensor) -> Tensor:
        """[rows, heads, queries, n]. `v` is the layer's cache, in which the queries' own values
        end at `kv_len`. Unlike a query or a key, a value does not turn with its position."""
        (rows, groups, _, size), queries = v.shape, self.phase.shape[2]
        slots = (kv_len[:, None] + torch.arange(-queries, 0, device=v.device)).clamp(min=0)
        own = v.gather(2, slots[:, None, :, None].expand(rows, groups, queries, size)).float()
        features = torch.cat(
            [torch.rms_norm(own, [size], eps=1e-6), self.phase.expand(-1, groups, -1, -1)], dim=3
        )
        weights = self.weights[layer].unflatten(0, (groups, -1))
        with torch.autocast(v.device.type, enabled=False):
            by_role = (features[:, :, None] @ weights.mT).flatten(1, 2)
        return torch.sum(by_role[..., None] * self.boosts, dim=3)
