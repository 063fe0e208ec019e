"""The attention function that a steered model runs: a thin caller of `layer_attention`.

A forward pass is biased only if it carries a `ForwardContext`. So transformers' own guidance, a
draft model and another model that shares the config all pass through here unbiased.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from lapa2_ext.attention.attend import layer_attention
from lapa2_ext.attention.metadata import AttentionMetadata
from lapa2_ext.attention.span_masked import guided_attention
from lapa2_ext.hf.context import ForwardContext, context_in
from lapa2_ext.hf.masks import LazyMask
from lapa2_ext.hf.trace import LayerInputs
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
        layer = context.trace.enter(module, context.metadata.layers, query, key)
        given["output_attentions"] = context.wants_weights
        if context.metadata.decoding or context.metadata.biases(layer) or context.guidance:
            metadata = context.metadata
    is_causal, position_bias = _is_causal(module, given), given.get("position_bias")
    mask = _mask(attention_mask, position_bias, is_causal, query, key, metadata)
    inputs = LayerInputs(query.shape[2], key, value, mask)
    if context is not None:
        is_additive = isinstance(mask, Tensor) and (mask.dtype != torch.bool or mask.shape[1] > 1)
        context.trace.record(inputs, is_causal and not is_additive)
    options = Options(
        *(given.get("scaling"), given.get("softcap") or None, given.get("s_aux")),
        *(given.get("dropout") or 0.0, bool(given.get("output_attentions"))),
    )
    if metadata is None and options.suit_flash and not isinstance(attention_mask, LazyMask):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **given)[0], None
    if context is None or metadata is None:
        out, weights = layer_attention(query, key, value, None, layer, mask, options)
    else:
        out, weights = _steered(context, query, inputs, layer, options)
    return out.transpose(1, 2).contiguous(), weights


def _steered(
    context: ForwardContext, query: Tensor, inputs: LayerInputs, layer: int | None, options: Options
) -> tuple[Tensor, Tensor | None]:
    _, key, value, mask = inputs
    if context.is_probe:  # the token's own value, with no rounding
        return value.repeat_interleave(query.shape[1] // value.shape[1], dim=1), None
    if context.span_masked is not None:
        mask = mask.block(slice(None), slice(0, 1)) if isinstance(mask, MaskBlocks) else mask
        both = context.metadata, context.span_masked
        return guided_attention(query, key, value, *both, layer, mask, options), None
    if context.borrowed:
        lent = context.borrowed[len(context.trace.keys) - 1]
        _, key, value, mask = _for_last_queries(lent, query, context.metadata)
    return layer_attention(query, key, value, context.metadata, layer, mask, options)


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


def _for_last_queries(lent: LayerInputs, query: Tensor, metadata: AttentionMetadata) -> LayerInputs:
    queries = lent.queries
    if queries == query.shape[2] or (lent.mask is None and metadata.decoding):
        return lent
    if isinstance(lent.mask, Tensor):
        return lent._replace(mask=lent.mask[:, :, -query.shape[2] :])
    whole = causal(queries, lent.key) if lent.mask is None else lent.mask
    return lent._replace(mask=whole.of_queries(queries - query.shape[2], queries))


def _mask(
    mask: Tensor | None,
    position_bias: Tensor | None,
    is_causal: bool,
    query: Tensor,
    key: Tensor,
    metadata: AttentionMetadata | None,
) -> Tensor | MaskBlocks | None:
    """For `layer_attention`. Here, no mask stands for SDPA's own: causal for several queries."""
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
