"""A prefill's mask, one block of queries at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# From some rows and queries to their mask, [rows, heads or 1, queries or 1, keys]: bool, True
# where a key is visible, or float, to be added to the logits.
Block = Callable[[slice, slice], Tensor]
# From some rows and queries to a range that holds all the keys that they see.
Reach = Callable[[slice, slice], slice]

_SURVEYED_QUERIES = 128


class CausalMask(NamedTuple):
    """Each query sees the keys up to its own, so the op needs no more than this to mask them."""

    end: int  # the keys up to and including the last query's
    real: Tensor | None = None  # bool [rows, keys], False on padding
    window: int | None = None


class MaskBlocks:
    """`reach` lets a block skip the future, padding and what has slid out of a window. It never
    waits for an accelerator."""

    def __init__(self, block: Block, reach: Reach | None = None) -> None:
        self.block, self.reach = block, reach
        self.causal: CausalMask | None = None  # set by a caller that knows the mask to be one

    def of_queries(self, first: int, stop: int) -> "MaskBlocks":
        def moved(queries: slice) -> slice:
            return slice(first + queries.start, min(first + queries.stop, stop))

        block, reach = self.block, self.reach
        return MaskBlocks(
            lambda rows, queries: block(rows, moved(queries)),
            None if reach is None else lambda rows, queries: reach(rows, moved(queries)),
        )


def causal(queries: int, k: Tensor) -> MaskBlocks:
    query, key = (torch.arange(count, device=k.device) for count in (queries, k.shape[2]))
    return MaskBlocks(
        lambda _, some: key <= query[None, None, some, None], lambda _, some: slice(0, some.stop)
    )


def blocks_of(mask: Tensor | MaskBlocks | None, q: Tensor, k: Tensor) -> MaskBlocks | None:
    """A tensor must broadcast to [rows, heads, queries, keys or more]."""
    if not isinstance(mask, Tensor):
        return mask
    whole = mask[..., : k.shape[2]].expand(len(q), -1, q.shape[2], -1)
    return of_block(lambda rows, queries: whole[rows, :, queries], whole)


def of_block(block: Block, like: Tensor) -> MaskBlocks:
    """The blocks have the dtype and device of `like`. Only a CPU can read their reach for free."""

    def reach(rows: slice, queries: slice) -> slice:
        return _hull(_edges(block(rows, queries)))

    return MaskBlocks(block, reach if like.is_cpu and like.dtype == torch.bool else None)


def surveyed(block: Block, rows: int, queries: int) -> MaskBlocks:
    """Reads the reach of a boolean mask now, in one transfer, for all the layers that use it."""
    step = _SURVEYED_QUERIES
    strips = [slice(first, first + step) for first in range(0, queries, step)]
    edges = [_edges(block(slice(row, row + 1), x)) for row in range(rows) for x in strips]
    table = torch.cat(edges).view(rows, len(strips), 2).cpu().numpy()

    def reach(rows: slice, queries: slice) -> slice:
        return _hull(table[rows, queries.start // step : -(-queries.stop // step)])

    return MaskBlocks(block, reach)


def _edges(block: Tensor) -> Tensor:
    """The first visible key and the one after the last; reversed if there is none."""
    seen = block.view(torch.uint8).amax(dim=(0, 1, 2)).bool()
    key = torch.arange(len(seen), device=seen.device)
    return torch.stack([key.where(seen, len(seen)).min(), (key + 1).where(seen, 0).max()])


def _hull(edges: Tensor | np.ndarray[Any, Any]) -> slice:
    return slice(int(edges[..., 0].min()), int(edges[..., 1].max()))
