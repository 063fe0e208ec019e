"""Lets a `DynamicCache` append in place. By itself, it copies all that it holds at each step."""

import contextlib
from collections.abc import Callable, Iterator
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
                stack.enter_context(overrides.Override(_update_of(layer)).on(layer, "update"))
        yield


class _Buffer:
    """Storage [rows, heads, slots, size], of which a layer holds a range of the slots."""

    _storage: Tensor | None = None

    def appended(self, held: Tensor, new: Tensor) -> Tensor:
        """As `torch.cat`. Beam search replaces `held`, and a window or a failed draft cuts it."""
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


def _update_of(layer: DynamicLayer) -> Callable[..., tuple[Tensor, Tensor]]:
    stock, buffers = layer.update, (_Buffer(), _Buffer())

    def update(keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not layer.is_initialized or keys.dim() != 4 or keys.dtype != layer.keys.dtype:
            return stock(keys, values, *args, **kwargs)
        added = keys.shape[2]
        layer.keys = keys = buffers[0].appended(layer.keys, keys)
        layer.values = values = buffers[1].appended(layer.values, values)
        if not layer.is_sliding:
            return keys, values
        layer.cumulative_length += added
        first = 1 - layer.sliding_window
        if not getattr(layer, "record_past", False):
            layer.keys, layer.values = keys[:, :, first:], values[:, :, first:]
        return keys[:, :, first - added :], values[:, :, first - added :]

    return update


def _drop_room(layer: DynamicLayer) -> None:
    if layer.is_initialized:
        both = layer.keys, layer.values
        layer.keys, layer.values = (x.clone(memory_format=torch.contiguous_format) for x in both)
