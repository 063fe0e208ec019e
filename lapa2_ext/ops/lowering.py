"""The op's further arguments, rewritten in PyTorch into calls that have none of them.

With `pytorch.attend` below it, this is the specification. It copies a paged cache.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from lapa2_ext.ops import pytorch
from lapa2_ext.ops.inputs import FLOAT8, GATE_EPSILON, MAX_FLOOR_BIAS, Inputs, full_bias

Backend = Callable[[Inputs], tuple[Tensor, Tensor]]


def attend(x: Inputs, plain: Backend = pytorch.attend) -> tuple[Tensor, Tensor]:
    if x.query_start is not None:
        return row_by_row(x, lambda row: attend(row, plain))
    x = _with_one_mask(x)
    if x.k.dtype == FLOAT8:
        out, share = attend(_dequantized(x), plain)
        return out.to(x.q.dtype), share
    x = _with_gates_in_the_bias(x)
    if x.floors is None:
        return plain(x)
    count = x.floors.shape[2]
    share = plain(x._replace(return_share=True))[1][..., :count]
    floor, most, boost = x.floors[:, None].unbind(dim=4)
    extra = (floor.log() - share.clamp(min=1e-37).log()).minimum(most).clamp(min=0) * boost
    extra = pad(extra.clamp(-MAX_FLOOR_BIAS, MAX_FLOOR_BIAS), (0, x.spans.shape[1] - count))
    return plain(x._replace(bias=full_bias(x.bias) + extra))


def row_by_row(x: Inputs, backend: Backend) -> tuple[Tensor, Tensor]:
    """For a call with `query_start`. It waits for the device."""
    assert x.query_start is not None
    _, heads, tokens, _ = x.q.shape
    out = x.q.new_zeros(1, heads, tokens, x.v.shape[3])
    share = x.q.new_zeros(1, heads, tokens, x.spans.shape[1] * x.return_share, dtype=torch.float)
    by_row = ["spans", "key_mask", "kv_start", "kv_len", "block_table", "span_q_mask"]
    by_row += ["k", "v"] * (x.block_table is None)
    token_axes = {"q": 2, "span_q": 2, "floors": 1, "gate_inputs": 1, "gate_gains": 1}
    for name, numbers in (("bias", x.bias), ("gain", x.gain)):
        if numbers is not None and numbers.dim() > 2:
            token_axes[name] = numbers.dim() - 2
        else:
            by_row.append(name)
    for row, (first, stop) in enumerate(
        itertools.pairwise(x.query_start.clamp(0, tokens).tolist())
    ):
        if first >= stop:
            continue
        cuts = dict.fromkeys(by_row, (0, row, 1))
        cuts |= {name: (axis, first, stop - first) for name, axis in token_axes.items()}
        parts = {
            name: part.narrow(*cut)
            for name, cut in cuts.items()
            if (part := getattr(x, name)) is not None
        }
        own = x._replace(**parts, query_start=None, shared_prefix=0, shared_rows=None)
        out[:, :, first:stop], share[:, :, first:stop] = backend(own)
    return out, share


def gathered(pool: Tensor, block_table: Tensor) -> Tensor:
    """A paged cache as [rows, kv_heads, keys, size]."""
    return pool[block_table.clamp(0, len(pool) - 1)].transpose(1, 2).flatten(2, 3)


def gated_bias(own_values: Tensor, weights: Tensor, inputs: Tensor, gains: Tensor) -> Tensor:
    """[rows, heads, queries, n], from values [rows, kv_heads, queries, size]; see `Inputs`."""
    _, kv_heads, _, size = own_values.shape
    own_values = torch.rms_norm(own_values.float(), [size], eps=GATE_EPSILON)
    features = torch.cat([own_values, inputs[:, None].expand(-1, kv_heads, -1, -1)], dim=3)
    with pytorch.without_autocast(weights.device):
        gates = (features[:, :, None] @ weights.unflatten(0, (kv_heads, -1)).mT).flatten(1, 2)
    return torch.sum(gates[..., None] * gains[:, None], dim=3)


def own_slots(kv_len: Tensor, queries: int) -> Tensor:
    """[rows, queries]. A query that precedes its row's first key gets a negative one."""
    return kv_len[:, None] + torch.arange(-queries, 0, device=kv_len.device)


def values_at(v: Tensor, slots: Tensor, block_table: Tensor | None = None) -> Tensor:
    """[rows, kv_heads, queries, size]"""
    slots, (rows, kv_heads, block_size, size) = slots.clamp(min=0), v.shape
    if block_table is None:
        return v.gather(2, slots[:, None, :, None].expand(rows, kv_heads, -1, size))
    return v[block_table.gather(1, slots // block_size), :, slots % block_size].transpose(1, 2)


def _with_one_mask(x: Inputs) -> Inputs:
    """With no `block_table` and no `kv_start`."""
    masks = [] if x.key_mask is None else [x.key_mask]
    if x.kv_start is not None:
        masks.append(torch.arange(x.keys, device=x.q.device) >= x.kv_start[:, None])
    if x.window and x.kv_len is not None:  # what no query sees may hold NaN
        first = x.kv_len.clamp(0, x.keys) - x.q.shape[2] + 1 - x.window
        masks.append(torch.arange(x.keys, device=x.q.device) >= first[:, None])
    if (table := x.block_table) is not None:
        masks.append(((table >= 0) & (table < len(x.k))).repeat_interleave(x.k.shape[2], dim=1))
        x = x._replace(k=gathered(x.k, table), v=gathered(x.v, table))
    mask = torch.stack(masks).all(dim=0) if len(masks) > 1 else next(iter(masks), None)
    return x._replace(key_mask=mask, kv_start=None, block_table=None)


def _dequantized(x: Inputs) -> Inputs:
    """All in float32 or wider, so that the scales cost no second rounding."""
    dtype = torch.promote_types(x.q.dtype, torch.float32)
    k, v = (
        part.to(dtype) if scale is None else part.to(dtype) * scale.reshape(-1, 1, 1)
        for part, scale in ((x.k, x.k_scale), (x.v, x.v_scale))
    )
    span_q = None if x.span_q is None else x.span_q.to(dtype)
    return x._replace(q=x.q.to(dtype), k=k, v=v, span_q=span_q, k_scale=None, v_scale=None)


def _with_gates_in_the_bias(x: Inputs) -> Inputs:
    if x.gate_weights is None or x.gate_inputs is None or x.gate_gains is None or not x.keys:
        return x
    rows, _, queries, _ = x.q.shape
    length = x.spans.new_full((rows,), x.keys) if x.kv_len is None else x.kv_len.clamp(0, x.keys)
    slots = own_slots(length, queries)
    seen = slots >= 0
    seen = seen if x.key_mask is None else seen & x.key_mask.gather(1, slots.clamp(min=0))
    own = values_at(x.v, slots).where(seen[:, None, :, None], 0)
    bias = full_bias(x.bias) + gated_bias(own, x.gate_weights, x.gate_inputs, x.gate_gains)
    return x._replace(bias=bias, gate_weights=None)
