"""The attention function that a steered model runs: a thin caller of `attend`.

A forward pass is biased only if it carries a `ForwardContext`. So guidance, a draft model and
another model that shares the config all pass through here unbiased.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from lapa2_ext.attention.attend import attend
from lapa2_ext.attention.metadata import AttentionMetadata
from lapa2_ext.hf.masks import LazyMask
from lapa2_ext.ops.prefill import MaskBlocks, Options

NAME = "lapa2"  # transformers treats names that contain "flash" or "sdpa" specially
CONTEXT = "lapa2_context"  # the keyword of `forward` that carries the ForwardContext


@dataclass
class ForwardContext:
    metadata: AttentionMetadata
    wants_weights: bool = False
    seen: list[tuple[int | None, int]] = field(default_factory=list)  # (layer, its keys)

    def require_used(self, model_name: str) -> None:
        """After the pass: raise unless it reached the attention of every chosen layer."""
        if not self.seen:
            raise RuntimeError(
                f"{model_name} cannot be steered: "
                "it does not hand the keywords of `forward` to the attention interface"
            )
        if missed := set(self.metadata.layers.named or ()) - {layer for layer, _ in self.seen}:
            raise RuntimeError(f"layers {sorted(missed)} of {model_name} have no attention to bias")


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **given: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output as [rows, queries, heads, head_dim], and the weights if they are wanted."""
    context: ForwardContext | None = given.pop(CONTEXT, None)
    layer, metadata = getattr(module, "layer_idx", None), None
    if context is not None:
        context.seen.append((layer, key.shape[2]))
        given["output_attentions"] = context.wants_weights
        if context.metadata.decoding or context.metadata.biases(layer):
            metadata = context.metadata
    options = Options(
        *(given.get("scaling"), given.get("softcap") or None, given.get("s_aux")),
        *(given.get("dropout") or 0.0, bool(given.get("output_attentions"))),
    )
    if metadata is None and options.suit_flash and not isinstance(attention_mask, LazyMask):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **given)[0], None

    is_causal = given.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    mask = _mask(attention_mask, given.get("position_bias"), is_causal, query, key, metadata)
    out, weights = attend(query, key, value, metadata, layer, mask, options)
    return out.transpose(1, 2).contiguous(), weights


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
