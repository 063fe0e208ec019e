"""The attention function that a steered model runs: a thin caller of `attend`.

A forward pass is biased only if it carries a `ForwardContext`. So transformers' own guidance, a
draft model and another model that shares the config all pass through here unbiased.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from lapa2_ext.attention.attend import attend
from lapa2_ext.attention.metadata import AttentionMetadata
from lapa2_ext.attention.shadow import attend_with_shadow
from lapa2_ext.hf.context import Kept, context_in
from lapa2_ext.hf.masks import LazyMask
from lapa2_ext.ops.mask_blocks import MaskBlocks, causal
from lapa2_ext.ops.prefill import Options

NAME = "lapa2"  # transformers treats names that contain "flash" or "sdpa" specially

_HONOURED = {"scaling", "softcap", "s_aux", "dropout", "output_attentions", "position_bias"}
_HONOURED |= {"is_causal"}
_IN_THE_MASK = {"sliding_window", "position_ids", "cache_position"}
_FOR_THE_MODEL = {"use_cache", "return_dict", "logits_to_keep", "output_hidden_states"}
_FOR_THE_MODEL |= {"output_router_logits", "num_items_in_batch"}
_KNOWN = _HONOURED | _IN_THE_MASK | _FOR_THE_MODEL
_MEANINGS = {"indices": "sparse", "block_indices": "block-sparse", "sinks": "per-token sink"}


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **given: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output as [rows, queries, heads, head_dim], and the weights if they are wanted."""
    context = context_in(given)
    _require_known(module, given, attention_mask, context.keywords if context else ())
    if _attends_across(module):  # its keys are not the prompt's
        context = None
    layer, metadata = None, None
    if context is not None:
        layer = context.enter(module, query, key)
        if context.probes is not None:  # the token's own value, with no rounding
            context.probes[layer] = query[:, :, 0]
            own = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
            return own.transpose(1, 2).contiguous(), None
        if context.shareable is not None and not (
            _is_in(context.shareable, key, value) and _sees_by_order(module, attention_mask, given)
        ):
            context.shareable = None
        given["output_attentions"] = context.wants_weights
        if context.metadata.decoding or context.metadata.biases(layer) or context.guidance:
            metadata = context.metadata
    options = Options(
        *(given.get("scaling"), given.get("softcap") or None, given.get("s_aux")),
        *(given.get("dropout") or 0.0, bool(given.get("output_attentions"))),
    )
    if metadata is None and options.suit_flash and not isinstance(attention_mask, LazyMask):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **given)[0], None

    if context is not None and context.borrowed is not None:
        key, value, mask, _ = _for_last_queries(context.borrowed.pop(0), query, context.metadata)
        out, _ = attend(query, key, value, metadata, layer, mask, options)
        return out.transpose(1, 2).contiguous(), None

    is_causal = _is_causal(module, given)
    mask = _mask(attention_mask, given.get("position_bias"), is_causal, query, key, metadata)
    if context is not None and context.shadow is not None:
        mask = mask.block(slice(None), slice(0, 1)) if isinstance(mask, MaskBlocks) else mask
        both = context.metadata, context.shadow
        out = attend_with_shadow(query, key, value, *both, layer, mask, options)
        return out.transpose(1, 2).contiguous(), None
    if context is not None and context.guidance is not None:
        context.kept.append(Kept(key, value, mask, query.shape[2]))
    out, weights = attend(query, key, value, metadata, layer, mask, options)
    return out.transpose(1, 2).contiguous(), weights


def _require_known(
    module: torch.nn.Module, given: dict[str, Any], mask: Tensor | None, passed_on: Collection[str]
) -> None:
    """An argument that we dropped could change the logits, even with the bias off."""
    for name, value in given.items():
        if value is None or name in _KNOWN or name in passed_on:
            continue
        # Our own masks are boolean, so the model has built this one, from its choice of keys.
        if name == "indices" and mask is not None and mask.is_floating_point():
            continue
        kind = f", for {_MEANINGS[name]} attention" if name in _MEANINGS else ""
        raise ValueError(
            f"{type(module).__name__} cannot be steered: "
            f"it passes the argument `{name}`{kind}, which lapa2_ext does not implement"
        )


def _attends_across(module: torch.nn.Module) -> bool:
    return "Cross" in type(module).__name__ or getattr(module, "is_cross_attention", False) is True


def _is_causal(module: torch.nn.Module, given: dict[str, Any]) -> bool:
    is_causal = given.get("is_causal")
    return bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)


def _is_in(cache: Cache, key: Tensor, value: Tensor) -> bool:
    """A model that computes with its cached tensors would not expect them to be paged."""
    return any(key is layer.keys and value is layer.values for layer in cache.layers)


def _sees_by_order(module: torch.nn.Module, mask: Tensor | None, given: dict[str, Any]) -> bool:
    """Whether a token sees no later one, and nothing is added for the distance between slots."""
    is_boolean = mask is None or (mask.dtype == torch.bool and mask.shape[1] == 1)
    return is_boolean and given.get("position_bias") is None and _is_causal(module, given)


def _for_last_queries(kept: Kept, query: Tensor, metadata: AttentionMetadata) -> Kept:
    first = kept.queries - query.shape[2]
    if not first:
        return kept
    if isinstance(kept.mask, Tensor):
        return kept._replace(mask=kept.mask[:, :, -query.shape[2] :])
    if kept.mask is None and metadata.decoding:
        return kept
    whole = causal(kept.queries, kept.key) if kept.mask is None else kept.mask
    return kept._replace(mask=whole.of_queries(first, kept.queries))


def _mask(
    mask: Tensor | None,
    position_bias: Tensor | None,
    is_causal: bool,
    query: Tensor,
    key: Tensor,
    metadata: AttentionMetadata | None,
) -> Tensor | MaskBlocks | None:
    """As `attend` takes it. Here, no mask stands for SDPA's own: causal for several queries."""
    if isinstance(mask, LazyMask) and position_bias is None:
        return mask.blocks if mask.whole is None else mask.whole
    is_causal, queries = is_causal and query.shape[2] > 1, query.shape[2]
    is_implied = is_causal or (metadata is not None and metadata.decoding)
    if mask is None and (position_bias is not None or not is_implied):
        mask = key.new_ones(1, 1, queries if is_causal else 1, key.shape[2], dtype=torch.bool)
        mask = mask.tril() if is_causal else mask
    if mask is None or position_bias is None:
        return mask
    if mask.dtype == torch.bool:
        return position_bias.where(mask, -torch.inf)
    return position_bias + mask
