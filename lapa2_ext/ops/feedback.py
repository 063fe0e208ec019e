"""A bias on the first span that depends on that span's share in the same call.

A bias b multiplies the span's weights by e^b. With p the share without it, the result is the old
one moved towards the attention over the span alone, by w / (1 + w), where w = p (e^b - 1). So the
cache is read once and the span twice, and no state is carried from step to step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lapa2_ext.ops import pytorch
from lapa2_ext.ops.attention import biased_attention

Rule = Callable[[Tensor], Tensor | None]  # from the share [rows, heads, queries] to a bias

MAX_BIAS = 60  # a share of 0 asks for an infinite bias


def attend(q: Tensor, k: Tensor, v: Tensor, rule: Rule, **options: Any) -> Tensor:
    """`biased_attention` with `kv_len`, for queries that lie past the first span."""
    out, shares = biased_attention(q, k, v, **options, return_share=True)
    if (bias := rule(shares[..., 0])) is None:
        return out
    span = options["spans"][:, :1]
    visible = pytorch.span_members(span, k.shape[2])[:, 0]
    if options["key_mask"] is not None:
        visible = visible & options["key_mask"]
    length = torch.minimum(span[:, 0, 1] + (q.shape[2] - 1), options["kv_len"])
    options |= {"key_mask": visible, "kv_len": length, "sinks": None}
    alone = biased_attention(q, k, v, **options, return_share=False)
    w = shares[..., 0] * bias.clamp(-MAX_BIAS, MAX_BIAS).expm1()
    return out.lerp(alone, (w / (1 + w).clamp(min=1e-6))[..., None].to(out.dtype))


def reweigh(weights: Tensor, inside: Tensor, rule: Rule) -> Tensor:
    """The same on explicit weights. `inside` is bool [rows, keys]."""
    inside = inside[:, None, None]
    share = (weights * inside).sum(dim=3)
    if (bias := rule(share)) is None:
        return weights
    gain = bias.clamp(-MAX_BIAS, MAX_BIAS).expm1()
    return weights * (1 + gain[..., None] * inside) / (1 + share * gain).clamp(min=1e-6)[..., None]
