"""The engine's paged KV cache, and the two forms in which a transformers model is handed it."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from lapa2_ext.control.soft import SoftPrefix
from lapa2_ext.engine.memory import require_memory
from lapa2_ext.ops.inputs import BLOCK_MULTIPLE
from lapa2_ext.ops.lowering import gathered

BLOCK_SIZE = BLOCK_MULTIPLE
# Block 0 belongs to no row. Padding reads its first slot, and writes to its second.
ZEROS, DISCARD = 0, 1


class KVCache:
    """Each layer's keys and values are [1, heads, slots, size], and appear at its first write."""

    def __init__(self) -> None:
        self.layers: dict[int, list[Tensor]] = {}
        self.paged: dict[int, tuple[Tensor, ...]] = {}  # views of them, as the op takes them
        self.blocks = 0

    @torch.inference_mode(False)
    def reserve(self, blocks: int) -> None:
        """It grows a tensor at a time, so that no more than one is held twice."""
        if blocks <= self.blocks:
            return
        added = max(blocks - self.blocks, self.blocks // 8)
        held = (x for both in self.layers.values() for x in both if x.is_cpu)
        require_memory(sum(x.nbytes // self.blocks for x in held) * added, "the KV cache")
        for layer, both in self.layers.items():
            del self.paged[layer]
            for i in range(2):
                both[i] = torch.nn.functional.pad(both[i], (0, 0, 0, added * BLOCK_SIZE))
            self.paged[layer] = (*map(_as_blocks, both),)
        self.blocks += added

    def copy(self, sources: dict[int, int]) -> None:
        """`sources` has the block to copy for each block that is to be filled."""
        for both in self.paged.values() if sources else ():
            to, source = torch.tensor([*sources.items()], device=both[0].device).unbind(dim=1)
            for blocks in both:
                blocks[to] = blocks[source]

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
        """`slots` is [rows * tokens], and the others are [rows, heads, tokens, size]."""
        if layer not in self.layers:
            with torch.inference_mode(False):
                shapes = (
                    (1, x.shape[1], self.blocks * BLOCK_SIZE, x.shape[3]) for x in (keys, values)
                )
                self.layers[layer] = [*map(Tensor.new_zeros, (keys, values), shapes)]
                self.paged[layer] = (*map(_as_blocks, self.layers[layer]),)
        slots = slots if slots.device == keys.device else slots.to(keys.device)
        for storage, new in zip(self.layers[layer], (keys, values), strict=True):
            is_one_row = new.shape[0] == 1
            storage.index_copy_(
                2, slots, new if is_one_row else new.transpose(0, 1).flatten(1, 2)[None]
            )
        return self.layers[layer]


def _as_blocks(storage: Tensor) -> Tensor:
    """[blocks, heads, block size, size], as the op takes a paged cache."""
    return storage.view(storage.shape[1], -1, BLOCK_SIZE, storage.shape[3]).transpose(0, 1)


def slots_of(block_table: Tensor, positions: Tensor) -> Tensor:
    return block_table.gather(1, positions // BLOCK_SIZE) * BLOCK_SIZE + positions % BLOCK_SIZE


class _OnePass(Cache):  # type: ignore[misc]
    """It tells the model and its masks where the pass's queries lie."""

    def __init__(self, cache: KVCache, past: Any, keys: int, is_later: bool = True) -> None:
        """`is_later` says that a whole pass has already written to the cache."""
        super().__init__(layers=[])
        self._cache, self._past, self._keys, self._is_later = cache, past, keys, is_later
        self._added: dict[int, int] = {}

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        if layer_idx and self._is_later and layer_idx not in self._cache.layers:
            return 0  # such as cross-attention with no image, which Mllama then skips
        return self._past + self._added.get(layer_idx, 0)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._keys, 0


class PrefillCache(_OnePass):
    """For a batch that is padded on the left. Each layer gets a copy of its rows' keys and values.

    A row may have computed some of the pass's tokens before. What those give is discarded.
    """

    def __init__(
        self,
        cache: KVCache,
        block_table: Tensor,
        attention_mask: Tensor,
        computed: Sequence[int],
        queries: int,
        soft: Sequence[tuple[int, SoftPrefix] | None] = (),
    ) -> None:
        """`soft` has each row's soft prefix, which replaces the filler from its position on."""
        keys = attention_mask.shape[1]
        super().__init__(cache, keys - queries, keys, is_later=any(computed))
        positions = attention_mask.cumsum(dim=1) - 1
        self._slots = slots_of(block_table, positions.clamp(min=0)).where(attention_mask, ZEROS)
        is_new = positions >= positions.new_tensor(computed)[:, None]
        self._new_slots = self._slots.where(is_new, DISCARD)[:, -queries:].flatten()
        self._soft = [
            (self._slots[row][attention_mask[row]][own[0] : own[0] + own[1].slots], own[1])
            for row, own in enumerate(soft)
            if own
        ]
        self._has_past = bool(any(computed) or self._soft)
        self._is_contiguous = len(positions) == 1 and bool((self._slots.diff() == 1).all())
        self._first = int(self._slots[0, 0])
        self._returned = weakref.WeakValueDictionary[int, Tensor]()

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self._added[layer_idx], both = keys.shape[2], [keys, values]
        stored = self._cache.write(layer_idx, self._new_slots, keys, values)
        for slots, prefix in self._soft:
            own = zip((prefix.keys[layer_idx], prefix.values[layer_idx]), both, strict=True)
            fitted = (x[None, : like.shape[1], :, : like.shape[3]].to(like) for x, like in own)
            self._cache.write(layer_idx, slots, *fitted)
        both = [*map(self._rows_of, stored)] if self._has_past else [x[:] for x in both]
        self._returned.update({id(x): x for x in both})
        return tuple(both)

    def has_returned(self, tensor: Tensor) -> bool:
        return id(tensor) in self._returned

    def _rows_of(self, storage: Tensor) -> Tensor:
        if self._is_contiguous:
            return storage.narrow(2, self._first, self._keys)
        rows = storage[0].index_select(1, self._slots.flatten().to(storage.device))
        return rows.view(len(rows), *self._slots.shape, -1).transpose(0, 1)


class DecodeCache(_OnePass):
    """For one token a row, each at a position of its own. Nothing here waits for the device."""

    def __init__(
        self, cache: KVCache, block_table: Tensor, positions: Tensor, live: Tensor, is_paged: bool
    ) -> None:
        """`positions` and `live` are [rows, 1]. A model that computes with its cached tensors
        would not expect them to be paged, and gets a copy."""
        super().__init__(cache, positions.max(), block_table.shape[1] * BLOCK_SIZE)
        self._positions = positions
        self._slots = slots_of(block_table, positions).where(live, DISCARD).flatten()
        self._block_table, self._is_paged = block_table, is_paged

    def get_query_offset(self, layer_idx: int = 0) -> Tensor:
        return self._positions

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        """Only the first token is kept. A second one is its span-masked query."""
        if keys.shape[2] > 1:
            keys, values = keys[:, :, :1], values[:, :, :1]
        self._added[layer_idx] = 1
        stored = self._cache.write(layer_idx, self._slots, keys, values)
        is_compiling = torch.compiler.is_compiling()  # a graph's inputs must not alias each other
        both = (*map(_as_blocks, stored),) if is_compiling else self._cache.paged[layer_idx]
        if self._is_paged:
            return both
        return tuple(gathered(x, self._block_table.to(x.device)) for x in both)
