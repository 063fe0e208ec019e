"""Soft prefixes in a model: whether one belongs to it, and how one gets into its cache."""

import warnings
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from lapa2_ext.control.soft import Origin, SoftPrefix
from lapa2_ext.hf import models, patches
from lapa2_ext.hf.models import Model

_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def origin_of(model: Model) -> Origin:
    samples = _weight_samples(model)
    names = list(samples)[:: max(len(samples) // 8, 1)]
    return Origin(models.base_of(model).name_or_path, {n: samples[n].tolist() for n in names})


def _weight_samples(model: Model) -> dict[str, Tensor]:
    """Weights tell a model better than its name: it may be a local copy, or a fine-tuned twin."""
    base = models.base_of(model)
    matrices = {"embeddings": base.get_input_embeddings().weight, **dict(base.named_parameters())}
    return {
        name: weight.detach()[len(weight) // 2, :16]
        for name, weight in matrices.items()
        if weight.dim() == 2 and weight.dtype in _PLAIN_DTYPES and not weight.is_meta
    }


def require_fit(model: Model, prefixes: Sequence[SoftPrefix]) -> None:
    keys, values = keys_and_values(model, [0])
    for prefix in prefixes:
        fits = _shapes(prefix.keys + prefix.values) == _shapes(keys + values)
        require_origin(model, prefix.origin, f"the prefix {prefix.label!r}", fits)


def require_origin(model: Model, origin: Origin, what: str, shapes_fit: bool) -> None:
    name, samples = models.base_of(model).name_or_path, _weight_samples(model)
    message = f"{what} was trained on {origin.name or 'another model'}, not on {name or 'this one'}"
    if not shapes_fit:
        raise ValueError(f"{message}: their layers or heads differ")
    for weight in samples.keys() & origin.weights.keys():
        # The tolerance admits the same model in another precision.
        ours, theirs = samples[weight].float().cpu(), torch.tensor(origin.weights[weight])
        if ours.shape != theirs.shape or not ours.allclose(theirs, rtol=2**-7, atol=1e-6):
            raise ValueError(f"{message}: their weights differ")
    if not origin.weights and PurePath(origin.name).name != PurePath(name).name:
        warnings.warn(f"{message}, if their names can be trusted", stacklevel=2)


def _shapes(layers: Sequence[Tensor]) -> list[tuple[int, int]]:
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
            keys[row, :, slot : slot + prefix.slots] = prefix.keys[self._layer]
            values[row, :, slot : slot + prefix.slots] = prefix.values[self._layer]
        return super().update(keys, values, *args, **kwargs)
