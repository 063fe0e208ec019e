"""Lets a `DynamicCache` append in place. By itself, it copies all that it holds at each step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from lapa2_ext import overrides

_LEAST_ROOM, _ROOM_PART = 64, 8  # a buffer has room for an eighth more slots, or for 64


@contextlib.contextmanager
def preallocated(cache: Any) -> Iterator[None]:
    """Afterwards the cache is as transformers would have left it. Other kinds are left alone."""
    with contextlib.ExitStack() as stack:
        for layer in cache.layers if type(cache) is DynamicCache and not cache.offloading else ():
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.get_seq_length():
                stack.callback(_drop_room, layer)
                stack.enter_context(overrides.Override(_Update(layer)).on(layer, "update"))
        yield


class _Buffer:
    """Storage [rows, heads, slots, size], of which a layer holds a range of the slots."""

    _storage: Tensor | None = None

    def appended(self, held: Tensor, new: Tensor) -> Tensor:
        """As `torch.cat`. A callback may replace `held`, and a window or a failed draft cuts it."""
        storage, count, added = self._storage, held.shape[2], new.shape[2]
        first = held.storage_offset() // max(held.stride(2), 1)
        if (
            storage is None
            or not _lies_in(storage, held)
            or first + count + added > storage.shape[2]
        ):
            slots = count + added + max(count // _ROOM_PART, _LEAST_ROOM)
            storage, first = held.new_empty(*held.shape[:2], slots, held.shape[3]), 0
            self._storage = storage
            storage.narrow(2, 0, count).copy_(held)
        storage.narrow(2, first + count, added).copy_(new)
        return storage.narrow(2, first, count + added)


def _lies_in(storage: Tensor, view: Tensor) -> bool:
    is_alike = view.shape[:2] == storage.shape[:2] and view.stride() == storage.stride()
    return is_alike and view.untyped_storage().data_ptr() == storage.data_ptr()


class _Update:
    """It is no closure, so that a deep copy of the cache appends to itself."""

    def __init__(self, layer: DynamicLayer) -> None:
        self._layer, self._stock = layer, layer.update
        self._keys, self._values = _Buffer(), _Buffer()

    def __call__(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer
        fits = layer.is_initialized and keys.dim() == 4 and keys.dtype == layer.keys.dtype
        if torch.compiler.is_compiling() or not fits:
            return self._stock(keys, values, *args, **kwargs)
        added = keys.shape[2]
        layer.keys = keys = self._keys.appended(layer.keys, keys)
        layer.values = values = self._values.appended(layer.values, values)
        if not layer.is_sliding:
            return keys, values
        layer.cumulative_length += added
        first = 1 - layer.sliding_window
        if not getattr(layer, "record_past", False):
            layer.keys, layer.values = keys[:, :, first:], values[:, :, first:]
        return keys[:, :, first - added :], values[:, :, first - added :]


def _drop_room(layer: DynamicLayer) -> None:
    if layer.is_initialized:
        both = layer.keys, layer.values
        layer.keys, layer.values = (x.clone(memory_format=torch.contiguous_format) for x in both)
