"""The preallocated KV cache of our decode loop. Where rows share a prefix, it is paged, and holds
that prefix once."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from lapa2_ext.attention.metadata import Pages
from lapa2_ext.engine.memory import require_memory
from lapa2_ext.ops.inputs import BLOCK_MULTIPLE

_BLOCK = BLOCK_MULTIPLE
_LEAST_SHARED = 64  # a shorter prefix saves less than its further launches cost


def worth_sharing(length: int) -> int:
    """The part of a prefix to share: whole blocks, or nothing."""
    return length // _BLOCK * _BLOCK if length >= _LEAST_SHARED else 0


class _AfterPrefix(DynamicLayer):  # type: ignore[misc]
    """Stores the rows' own keys. Each row gets a copy of the prefix only while its layer runs."""

    def __init__(self, prefix: DynamicLayer) -> None:
        super().__init__()
        self.prefix = prefix

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        own, common = super().update(keys, values), (self.prefix.keys, self.prefix.values)
        pairs = zip(common, own, strict=True)
        return tuple(torch.cat([x.expand(len(y), -1, -1, -1), y], dim=2) for x, y in pairs)

    def get_seq_length(self) -> int:
        return int(self.prefix.get_seq_length() + super().get_seq_length())


def after(prefix: Cache) -> Cache:
    """For a prefill that goes on, in many rows, from the one row of `prefix`."""
    return Cache(layers=[_AfterPrefix(layer) for layer in prefix.layers])


class Contiguous:
    """The plain layout, [rows, heads, slots, size]."""

    pages: Pages | None = None

    def __init__(self, copies: int, slots: int) -> None:
        self.copies, self.slots = copies, slots

    def allocate(self, prefix: Tensor | None, prompts: Tensor) -> Tensor:
        count, heads, width, size = prompts.shape
        storage = prompts.new_zeros(count, self.copies, heads, self.slots, size)
        storage[:, :, :, :width] = prompts[:, None]
        return storage.flatten(0, 1)

    def places(self, slot: Tensor) -> Tensor:
        return slot

    def write(self, storage: Tensor, places: Tensor, new: Tensor) -> Tensor:
        """`new` is [rows, heads, 1, size]. Returns the cache as attention takes it."""
        return storage.index_copy_(2, places, new)


class Paged(Contiguous):
    """The paged layout. First come the blocks common to all rows, then each prompt's whole ones,
    then each row's own. It is stored as [1, heads, places, size], so that a row's blocks follow
    each other in memory."""

    pages: Pages

    def __init__(self, real: Tensor, copies: int, common: int, slots: int) -> None:
        super().__init__(copies, slots + -slots % _BLOCK)
        (prompts, width), rows = real.shape, len(real) * copies
        self._whole = whole = width // _BLOCK * _BLOCK
        owners = (1, prompts, rows)
        lengths = (common, whole - common, self.slots - whole)
        self._sizes = [count * length for count, length in zip(owners, lengths, strict=True)]
        numbers = torch.arange(sum(self._sizes) // _BLOCK, dtype=torch.int32, device=real.device)
        parts = numbers.split([size // _BLOCK for size in self._sizes])
        table = [
            part.view(count, len(part) // count).repeat_interleave(rows // count, dim=0)
            for part, count in zip(parts, owners, strict=True)
        ]
        # The kernels read one level once: the one that spares them more.
        by_prompt = whole * (rows - prompts) > common * (rows - 1)
        self.pages = Pages(
            torch.cat(table, dim=1), *(whole, copies) if by_prompt else (common, rows)
        )

    def allocate(self, prefix: Tensor | None, prompts: Tensor) -> Tensor:
        count, heads, _, size = prompts.shape
        storage = prompts.new_zeros(1, heads, sum(self._sizes), size)
        common, by_prompt, by_row = storage[0].split(self._sizes, dim=1)
        if prefix is not None:
            common.copy_(prefix[0])
        whole, rest = prompts.transpose(0, 1).tensor_split([self._whole - self._sizes[0]], dim=2)
        by_prompt.view(whole.shape).copy_(whole)
        by_row.view(heads, count, self.copies, -1, size)[..., : rest.shape[2], :] = rest[:, :, None]
        return storage

    def places(self, slot: Tensor) -> Tensor:
        return self.pages.block_table.index_select(1, slot // _BLOCK)[:, 0] * _BLOCK + slot % _BLOCK

    def write(self, storage: Tensor, places: Tensor, new: Tensor) -> Tensor:
        storage.index_copy_(2, places, new.transpose(0, 2))
        return storage.view(storage.shape[1], -1, _BLOCK, storage.shape[3]).transpose(0, 1)


def layout_for(
    prompts: Cache, real: Tensor, copies: int, common: int, slots: int, is_shareable: bool
) -> Contiguous:
    """`real` is [prompts, width], of which the first `common` slots are equal in all prompts."""
    is_paged = is_shareable and (common or (copies > 1 and worth_sharing(real.shape[1])))
    held = (x for layer in prompts.layers for x in (layer.keys, layer.values) if x is not None)
    slot_bytes = sum(x[0, :, 0].nbytes for x in held if x.is_cpu)
    own_slots = slots - real.shape[1] if is_paged else slots
    require_memory(slot_bytes * own_slots * len(real) * copies, "the KV cache")
    return Paged(real, copies, common, slots) if is_paged else Contiguous(copies, slots)


class _Layer(StaticLayer):  # type: ignore[misc]
    places: Tensor
    end: Tensor

    def __init__(self, layout: Contiguous, prompt: DynamicLayer) -> None:
        super().__init__(layout.slots)
        self._layout, self.is_initialized = layout, prompt.is_initialized
        if self.is_initialized:
            prefix = getattr(prompt, "prefix", DynamicLayer())
            self.keys = layout.allocate(prefix.keys, prompt.keys)
            self.values = layout.allocate(prefix.values, prompt.values)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Only the first token is kept. A second one is its shadow."""
        if keys.shape[2] > 1:
            keys, values = keys[:, :, :1], values[:, :, :1]
        self.cumulative_length, places = self.end, self.places.to(keys.device)
        write = self._layout.write
        return write(self.keys, places, keys), write(self.values, places, values)


class DecodeCache(Cache):  # type: ignore[misc]
    def __init__(self, layout: Contiguous, prompts: Cache) -> None:
        """It empties `prompts` a layer at a time, so that no more than one is held twice."""
        super().__init__(layers=[])
        self._layout = layout
        while prompts.layers:
            self.layers.append(_Layer(layout, prompts.layers.pop(0)))

    def begin_step(self, end: Tensor) -> Pages | None:
        """`end` is int64 [1]: the slots so far, this step's included."""
        slot = end - 1
        step = slot[0], self._layout.places(slot), end[0]
        for layer in self.layers:
            layer.cumulative_length, layer.places, layer.end = step
        return self._layout.pages
