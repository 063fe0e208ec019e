"""Soft prefixes in a model: what a text leaves in its cache, and whether a prefix belongs to it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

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
        base(
            torch.tensor([ids], device=models.device_of(base)),
            use_cache=True,
            **{models.CACHE: cache},
        )
    return tuple(x.keys[0] for x in cache.layers), tuple(x.values[0] for x in cache.layers)
