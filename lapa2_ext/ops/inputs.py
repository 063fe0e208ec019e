"""The arguments of one attention call, and their checks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    """In the order of the op's schema. `biased_attention` describes each."""

    q: Tensor
    k: Tensor
    v: Tensor
    spans: Tensor
    bias: Tensor
    key_mask: Tensor | None = None
    kv_len: Tensor | None = None
    scale: float | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    return_share: bool = False


_INTEGERS = (torch.int32, torch.int64)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check(x: Inputs) -> None:
    """Raise ValueError for inputs that no backend takes. Reads no tensor's contents."""
    if not x.q.dim() == x.k.dim() == x.v.dim() == 4:
        raise ValueError(
            "q, k and v must be [rows, heads, positions, size], but have shapes "
            f"{list(x.q.shape)}, {list(x.k.shape)} and {list(x.v.shape)}"
        )
    rows, heads, queries, size = x.q.shape
    _, kv_heads, keys, _ = x.k.shape
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q's {heads} heads are not a multiple of k's {kv_heads}")
    if size == 0:
        raise ValueError("the head size is 0")
    if x.spans.dim() != 3:
        raise ValueError(f"spans must be [rows, n, 2], but has shape {list(x.spans.shape)}")
    n = x.spans.shape[1]

    device, own = x.q.device, (x.q.dtype,)
    for name, tensor, shape, dtypes in (
        ("q", x.q, x.q.shape, _FLOATS),
        ("k", x.k, (rows, kv_heads, keys, size), own),
        ("v", x.v, (rows, kv_heads, keys, x.v.shape[3]), own),
        ("spans", x.spans, (rows, n, 2), _INTEGERS),
        (
            "bias",
            x.bias,
            {4: (rows, heads, queries, n), 3: (rows, queries, n)}.get(x.bias.dim(), (rows, n)),
            (torch.float32, torch.float64) if own == (torch.float64,) else (torch.float32,),
        ),
        ("key_mask", x.key_mask, (rows, keys), (torch.bool,)),
        ("kv_len", x.kv_len, (rows,), _INTEGERS),
        ("sinks", x.sinks, (heads,), _FLOATS),
    ):
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
        if tensor.device != device:
            raise ValueError(f"{name} is on device {tensor.device}, but q is on {device}")

    if x.scale is not None and not math.isfinite(x.scale):
        raise ValueError(f"scale must be finite, not {x.scale}")
    if x.softcap is not None and not 0 < x.softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, not {x.softcap}")


def full_bias(bias: Tensor) -> Tensor:
    """Any form of the bias as [rows, heads or 1, queries or 1, n]."""
    return bias[(slice(None), *[None] * (4 - bias.dim()))]


def scale_for(q: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale
