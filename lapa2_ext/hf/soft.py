"""Soft prefixes in a model: whether one belongs to it, and how one gets into its cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from lapa2_ext.control.soft import SoftPrefix
from lapa2_ext.hf import models, patches
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.origins import require_origin


def require_fit(model: Model, prefixes: Sequence[SoftPrefix]) -> None:
    keys, values = keys_and_values(model, [0])
    own, count = _shapes(keys + values), models.text_config(model).num_hidden_layers
    # PEFT gives every layer the widest shape, even one that reads another's keys and values.
    as_in_peft = [tuple(map(max, zip(*own, strict=True)))] * (2 * count)
    for prefix in prefixes:
        found = _shapes(prefix.keys + prefix.values)
        fits = found == own or (not prefix.after_start and found == as_in_peft)
        require_origin(model, prefix.origin, f"the prefix {prefix.label!r}", fits)


def _shapes(layers: Sequence[Tensor]) -> list[tuple[int, ...]]:
    return [(layer.shape[0], layer.shape[2]) for layer in layers]


@torch.no_grad()
def keys_and_values(model: Model, ids: list[int]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """What a text leaves in the cache. For each layer, [kv_heads, tokens, size]."""
    base, cache = models.base_of(model), DynamicCache()
    with patches.our_attention(base):
        base(torch.tensor([ids], device=base.device), use_cache=True, **{models.CACHE: cache})
    return tuple(x.keys[0] for x in cache.layers), tuple(x.values[0] for x in cache.layers)


class Placed(NamedTuple):
    row: int
    slot: int
    prefix: SoftPrefix


def planting_cache(placed: Sequence[Placed]) -> DynamicCache:
    """An empty cache for a pass in which filler tokens hold the slots of each soft prefix.

    So rows with soft prefixes of any length, with texts and with neither share one pass, and their
    positions, masks and sliding windows need no case of their own.
    """
    cache = DynamicCache()
    layers = len(placed[0].prefix.keys) if placed else 0
    cache.layers.extend(_PlantingLayer(placed, layer) for layer in range(layers))
    return cache


class _PlantingLayer(DynamicLayer):  # type: ignore[misc]
    def __init__(self, placed: Sequence[Placed], layer: int) -> None:
        super().__init__()
        self._placed, self._layer = placed, layer

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        keys, values = keys.clone(), values.clone()
        for row, slot, prefix in self._placed:
            for target, layers in ((keys, prefix.keys), (values, prefix.values)):
                own = layers[self._layer][: target.shape[1], :, : target.shape[3]]
                target[row, :, slot : slot + prefix.slots] = own
        return super().update(keys, values, *args, **kwargs)
