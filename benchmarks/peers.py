"""The ways to run one decode step of attention with a bias on the first keys.

Each takes a case, and returns the call to time. What a model would build once for all its layers,
such as a mask, is built beforehand.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import lapa2_ext

SPAN = 16  # keys; a multiple of 8 keeps the second segment aligned


class Case(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor  # float32 [rows]

    @property
    def folded(self) -> Tensor:
        """The heads of a group as the queries of its KV head, so no key is read twice."""
        return self.q.view(*self.k.shape[:2], -1, self.q.shape[3])


Call = Callable[[], Tensor]


def ours(x: Case, backend: str | None = None) -> Call:
    spans = x.bias.new_tensor([0, SPAN], dtype=torch.int32).repeat(len(x.q), 1, 1)
    options = {"spans": spans, "bias": x.bias[:, None], "backend": backend or x.q.device.type}
    return functools.partial(lapa2_ext.biased_attention, x.q, x.k, x.v, **options)


def masked_sdpa(backend: SDPBackend, x: Case) -> Call:
    keys, q = x.k.shape[2], x.folded
    mask = q.new_zeros(len(q), 1, 1, keys + -keys % 16)[..., :keys]  # aligned, or SDPA copies it
    mask[..., :SPAN] = x.bias[:, None, None, None]
    mask = mask.expand(-1, -1, q.shape[2], -1)

    def call() -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, x.k, x.v, mask)

    return call


def _flex(x: Case) -> Tensor:
    bias = x.bias

    def add_bias(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.where(key < SPAN, score + bias[row], score)

    return flex_attention(x.folded, x.k, x.v, score_mod=add_bias)


_compiled_flex = torch.compile(_flex, fullgraph=True)


def flex(x: Case) -> Call:
    """One compilation serves every length."""
    for cache in (x.k, x.v):
        torch._dynamo.maybe_mark_dynamic(cache, 2)
    return functools.partial(_compiled_flex, x)


def flash_by_segment(x: Case) -> Call:
    """Flash on the span and on the rest, merged by their log-sum-exp."""
    aten, q, bias = torch.ops.aten, x.folded, x.bias[:, None, None]
    flash = (
        aten._scaled_dot_product_flash_attention
        if q.is_cuda
        else aten._scaled_dot_product_flash_attention_for_cpu
    )

    def call() -> Tensor:
        span, span_lse = flash(q, x.k[:, :, :SPAN], x.v[:, :, :SPAN])[:2]
        rest, rest_lse = flash(q, x.k[:, :, SPAN:], x.v[:, :, SPAN:])[:2]
        return rest.lerp(span, (span_lse + bias - rest_lse).sigmoid()[..., None].to(q.dtype))

    return call


def unbiased_flash(x: Case) -> Call:
    """On a GPU, flash folds the group itself, and then also splits the keys."""
    q = x.q if x.q.is_cuda else x.folded

    def call() -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return scaled_dot_product_attention(q, x.k, x.v, enable_gqa=q.is_cuda)

    return call


def biased(device: str) -> dict[str, Callable[[Case], Call]]:
    backends = {}
    if device == "cuda":
        backends["SDPA efficient"] = SDPBackend.EFFICIENT_ATTENTION
        backends["SDPA cuDNN"] = SDPBackend.CUDNN_ATTENTION
    else:
        backends["SDPA math"] = SDPBackend.MATH
        backends["SDPA fused"] = SDPBackend.FLASH_ATTENTION  # the CPU's takes a mask
    masked = {name: functools.partial(masked_sdpa, backend) for name, backend in backends.items()}
    return masked | {"flex": flex, "flash by segment": flash_by_segment}
