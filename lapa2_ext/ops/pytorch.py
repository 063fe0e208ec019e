"""Biased attention in plain PyTorch: the specification, the fallback and the gradient."""

import contextlib
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from lapa2_ext.ops.inputs import Inputs, full_bias, scale_for


class SpanQuery(NamedTuple):
    """The op's `span_q`, with the keys that it scores."""

    q: Tensor
    keys: Tensor  # bool [rows, keys]

    @classmethod
    def of(cls, q: Tensor | None, mask: Tensor | None, inside: Tensor) -> "SpanQuery | None":
        if q is None:
            return None
        return cls(q, (inside if mask is None else inside & mask[..., None]).any(dim=1))


def attend(x: Inputs) -> tuple[Tensor, Tensor]:
    """The output and the shares. Without `return_share`, the shares have no columns."""
    rows, _, queries, _ = x.q.shape
    keys = x.k.shape[2]
    position = torch.arange(keys, device=x.q.device)
    length = keys if x.kv_len is None else x.kv_len.clamp(0, keys).view(rows, 1, 1, 1)
    last_key = length + torch.arange(-queries, 0, device=x.q.device)[:, None]
    visible = position <= last_key
    if x.key_mask is not None:
        visible = visible & x.key_mask[:, None, None]

    k, v = x.k, x.v
    if queries and (x.key_mask is not None or x.kv_len is not None):
        # A dead slot's weight is 0, but 0 times its NaN is not. Keys matter for q's gradient only.
        live = visible[:, :, -1, :, None]
        v = v.where(live, 0)
        k = k.where(live, 0) if torch.is_grad_enabled() else k
    if x.window:
        visible = visible & (position > last_key - x.window)

    inside = span_members(x.spans, keys)
    offsets, span_q = span_offsets(inside, x.bias), SpanQuery.of(x.span_q, x.span_q_mask, inside)
    weights = attention_weights(x.q, k, offsets, visible, x.scale, x.softcap, x.sinks, span_q)
    share = shares(weights, inside if x.return_share else inside[:, :0])
    return weigh_values(with_gains(weights, inside, x.gain), v), share


def span_members(spans: Tensor, keys: int) -> Tensor:
    """Whether each key lies in each span: [rows, n, keys]."""
    position = torch.arange(keys, device=spans.device)
    return (spans[..., :1] <= position) & (position < spans[..., 1:])


def span_offsets(inside: Tensor, bias: Tensor) -> Tensor:
    """What the spans add to each logit: [rows, heads or 1, queries or 1, keys]."""
    bias = full_bias(bias)
    offsets = bias.new_zeros(*bias.shape[:3], inside.shape[2])
    for span in range(inside.shape[1]):  # a product would turn a bias of -inf into NaN
        offsets = offsets + bias[..., span, None].where(inside[:, None, None, span], 0)
    return offsets


def with_gains(weights: Tensor, inside: Tensor, gain: Tensor | None) -> Tensor:
    if gain is None or not inside.shape[1]:
        return weights
    each = (
        full_bias(gain)[..., span, None].where(inside[:, None, None, span], 1)
        for span in range(inside.shape[1])
    )
    return weights * functools.reduce(torch.mul, each)


def attention_weights(
    q: Tensor,
    k: Tensor,
    offsets: Tensor | None,
    visible: Tensor | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    span_q: SpanQuery | None = None,
) -> Tensor:
    """[rows, heads, queries, keys], in float32 or wider. A query that sees no key gets zeros."""
    logits = _grouped_product(q, k.mT)
    if span_q is not None:
        logits = _grouped_product(span_q.q, k.mT).where(span_q.keys[:, None, None], logits)
    logits = logits * scale_for(q, scale)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if offsets is not None:
        logits = logits + offsets
    if visible is not None:
        logits = logits.where(visible, -math.inf)
    if sinks is not None:
        sink = sinks.to(logits.dtype)[:, None, None].expand(*logits.shape[:3], 1)
        logits = torch.cat([logits, sink], dim=-1)
    masked_logits = logits.isneginf().all(dim=-1, keepdim=True)
    weights = logits.masked_fill(masked_logits, 0).softmax(dim=-1).masked_fill(masked_logits, 0)
    return weights[..., : k.shape[2]]


def shares(weights: Tensor, inside: Tensor) -> Tensor:
    return _grouped_product(weights, inside.mT[:, None]).float()


def weigh_values(weights: Tensor, v: Tensor) -> Tensor:
    return _grouped_product(weights, v).to(v.dtype)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    kind = device.type
    # torch 2.11 cannot trace `is_autocast_available`.
    has_autocast = torch.compiler.is_compiling() or torch.amp.is_autocast_available(kind)
    autocasts = has_autocast and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if autocasts else contextlib.nullcontext()


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in float32 or wider. Each head of b serves a group of a's, and is not repeated."""
    rows, heads, queries, inner = a.shape
    dtype = torch.promote_types(a.dtype, torch.float32)
    folded = a.reshape(rows, b.shape[1], heads // b.shape[1] * queries, inner)
    with without_autocast(a.device):
        product = folded.to(dtype) @ b.to(dtype)
    return product.reshape(rows, heads, queries, b.shape[3])
