"""Biased attention for many queries, in memory that is linear in the length.

Each span becomes one more column of the heads: its bias in q, and in k and v a 1 for each key that
it holds. Stock flash attention then adds the bias to the logits, and returns the span's share of
the attention as a column of its output. A mask is evaluated one block of queries at a time.

Flash attention has no place for a gain or a `span_q`, so the queries that have those get
explicit weights, also a block at a time.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout, pad, scaled_dot_product_attention

from lapa2_ext import overrides
from lapa2_ext.ops import pytorch
from lapa2_ext.ops.inputs import Inputs, full_bias, scale_for
from lapa2_ext.ops.mask_blocks import MaskBlocks, causal, of_block
from lapa2_ext.ops.pytorch import SpanQuery

# Of a mask or of explicit weights, unless one row's block needs more. A CPU's blocks should stay in
# its cache, and a GPU's should take few launches.
BLOCK_ELEMENTS, GPU_BLOCK_ELEMENTS = 2**22, 2**26
_FLASH_QUERIES, _EXPLICIT_QUERIES = 512, 128  # in a block on a CPU, and at least so many on a GPU


class Options(NamedTuple):
    """What a layer asks of its attention. `biased_attention` describes the first three."""

    scale: float | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0
    return_weights: bool = False

    @property
    def suit_flash(self) -> bool:
        plain = self.softcap is None and self.sinks is None and self.scale != 0
        return plain and not self.return_weights


class Attended(NamedTuple):
    out: Tensor  # [rows, heads, queries, head_dim]
    share: Tensor  # float32 [rows, heads, queries, n]
    weights: Tensor | None = None  # [rows, heads, queries, keys]


class Gains(NamedTuple):
    """The op's `gain` and `span_q`, for the last queries. Earlier ones have neither."""

    gain: Tensor  # [rows, heads or 1, last queries, n]
    span_q: SpanQuery | None
    is_alone: bool = False  # no query has a bias, and no share is wanted

    def of_block(self, rows: slice, queries: slice, keys: slice) -> "Gains":
        x = self.span_q
        return Gains(
            self.gain[rows, :, queries], x and SpanQuery(x.q[rows, :, queries], x.keys[rows, keys])
        )


def prefill_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    inside: Tensor,
    bias: Tensor,
    mask: MaskBlocks | None,
    options: Options,
    mask_keys: int = 0,
    gains: Gains | None = None,
) -> Attended:
    """`inside` is bool [rows, n, keys], and `bias` is [rows, heads or 1, queries, n].

    With no mask, query i sees the keys up to key i. If the mask is cut from a wider one, that has
    `mask_keys` keys.
    """
    value_dim, n, queries = v.shape[3], inside.shape[1], q.shape[2]
    if gains is not None:
        return _with_gains(q, k, v, inside, bias, mask, options, gains)
    options = options._replace(scale=(scale := scale_for(q, options.scale)))
    # Flash kernels need one width for all three, and on a GPU a multiple of 8.
    first = max(q.shape[3], value_dim)
    width = first + n + (0 if q.is_cpu else -(first + n) % 8)
    members = inside.mT[:, None]
    v = _widened(v, members, first, width)
    if options.suit_flash:
        # Finite, because it is also multiplied by 0.
        most = min(torch.finfo(x.dtype).max for x in (q, bias)) / 16
        q = _widened(q, (bias / scale).clamp(-most, most), first, width)
        k = _widened(k, members, first, width)

    weights = None
    if mask is None and options.suit_flash:
        out = _flash(q, k[:, :, :queries], v[:, :, :queries], None, options)
    else:
        cost = max(k.shape[2] * (1 if options.suit_flash else q.shape[1]), mask_keys)
        mask = causal(queries, k) if mask is None else mask
        out, _, weights = _in_blocks(q, k, v, inside, bias, mask, options, cost)
    return Attended(out[..., :value_dim], out[..., first : first + n].float(), weights)


def unbiased_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: MaskBlocks | None, options: Options
) -> Attended:
    no_span = k.new_empty(len(k), 0, k.shape[2], dtype=torch.bool), q[:, :1, :, :0].float()
    return prefill_attention(q, k, v, *no_span, mask, options)


def _with_gains(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    inside: Tensor,
    bias: Tensor,
    mask: MaskBlocks | None,
    options: Options,
    gains: Gains,
) -> Attended:
    queries, cost = q.shape[2], k.shape[2] * q.shape[1]
    first = queries - gains.gain.shape[2]
    later = (causal(queries, k) if mask is None else mask).of_queries(first, queries)
    last = _in_blocks(
        q[:, :, first:], k, v, inside, bias[:, :, first:], later, options, cost, gains
    )
    if not first:
        return last
    spans = 0 if gains.is_alone else inside.shape[1]  # each costs a copy of the keys and values
    earlier = prefill_attention(
        q[:, :, :first],
        k,
        v,
        inside[:, :spans],
        bias[:, :, :first, :spans],
        None if mask is None else mask.of_queries(0, first),
        options,
    )
    out = torch.cat([earlier.out, last.out], dim=2)
    share = torch.cat([earlier.share, last.share[..., :spans]], dim=2)
    if earlier.weights is None or last.weights is None:
        return Attended(out, share)
    return Attended(out, share, torch.cat([earlier.weights, last.weights], dim=2))


def attend_inputs(x: Inputs) -> tuple[Tensor, Tensor]:
    """As a backend of `biased_attention`. Like the others, it computes in float32 or wider."""
    (rows, _, queries, _), keys = x.q.shape, x.k.shape[2]
    position = torch.arange(keys, device=x.q.device)
    length = position.new_full((rows,), keys) if x.kv_len is None else x.kv_len.clamp(0, keys)
    last_key = length[:, None] + torch.arange(-queries, 0, device=x.q.device)
    live = position < length[:, None]
    live = live if x.key_mask is None else live & x.key_mask

    def mask(rows: slice, queries: slice) -> Tensor:
        last = last_key[rows, queries, None]
        visible = live[rows, None] & (position <= last)
        return (visible & (position > last - x.window) if x.window else visible)[:, None]

    dtype = torch.promote_types(x.q.dtype, torch.float32)
    k, v = (part.to(dtype).where(live[:, None, :, None], 0) for part in (x.k, x.v))
    inside, bias = pytorch.span_members(x.spans, keys), full_bias(x.bias)
    unmasked = x.key_mask is None and x.kv_len is None and queries == keys and not x.window
    gains = None
    if x.gain is not None or x.span_q is not None:
        gain = torch.ones_like(bias) if x.gain is None else full_bias(x.gain)
        span_q = SpanQuery.of(x.span_q, x.span_q_mask, inside)
        gains = Gains(gain.expand(-1, -1, queries, -1), span_q)
    with pytorch.without_autocast(x.q.device):
        out, share, _ = prefill_attention(
            *(x.q.to(dtype), k, v, inside, bias.expand(-1, -1, queries, -1)),
            None if unmasked else of_block(mask, live),
            Options(x.scale, x.softcap, x.sinks),
            gains=gains,
        )
    # Flash attention has a finite bias for -inf, so it attends to hidden keys if it sees no others.
    sees_none = (share * bias.isneginf()).sum(dim=3, keepdim=True) > 0.5
    out, share = (part.masked_fill(sees_none, 0) for part in (out, share))
    return out.to(x.q.dtype).contiguous(), share[..., : None if x.return_share else 0].contiguous()


def _widened(x: Tensor, columns: Tensor, first: int, width: int) -> Tensor:
    if x.shape[3] == width:
        return x
    x = pad(x, (0, width - x.shape[3]))
    x[..., first : first + columns.shape[3]] = columns
    return x


def _flash(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    if q.is_cpu and q.requires_grad and q.dtype == torch.bfloat16:  # whose backward pass is slow
        return _flash(q.float(), k.float(), v.float(), mask, options).to(q.dtype)
    if not q.is_cpu:  # where grouped heads can send SDPA to its quadratic backend
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if mask is not None and mask.is_floating_point():
        mask = mask.to(q.dtype)
    arguments = q, k, v, mask, options.dropout, mask is None
    if torch.compiler.is_compiling():
        return scaled_dot_product_attention(*arguments, scale=options.scale, enable_gqa=q.is_cpu)
    with overrides.shared(torch.backends.cuda, "cuDNN", _without_cudnn):
        return scaled_dot_product_attention(*arguments, scale=options.scale, enable_gqa=q.is_cpu)


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """It would build a plan for each new shape, and each block has one of its own."""
    cuda = torch.backends.cuda
    was_on = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(was_on and not cuda.mem_efficient_sdp_enabled())
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(was_on)


def _in_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    inside: Tensor,
    bias: Tensor,
    mask: MaskBlocks,
    options: Options,
    cost: int,
    gains: Gains | None = None,
) -> Attended:
    """`cost` counts the elements that a block needs for each query of each row. The shares are
    there only with `gains`, which must cover all these queries."""
    is_flash = options.suit_flash and gains is None
    (rows, heads, queries, _), keys = q.shape, k.shape[2]
    height = min(queries, _FLASH_QUERIES if is_flash else _EXPLICIT_QUERIES)
    most = BLOCK_ELEMENTS if q.is_cpu else GPU_BLOCK_ELEMENTS // (1 if is_flash else 2)
    height = height if q.is_cpu else min(queries, max(most // cost, height))
    depth = max(most // (height * cost), 1)
    share = bias.new_zeros(rows, heads, queries, inside.shape[1] * (gains is not None))
    if is_flash and height == queries and depth >= rows:
        block = mask.block(slice(0, rows), slice(0, queries))[..., :keys]
        return Attended(_flash(q, k, v, block, options), share)
    trims = (height < queries or depth < rows) and not torch.compiler.is_compiling()
    out = v.new_zeros(rows, heads, queries, v.shape[3])
    all_weights = q.new_zeros(rows, heads, queries, keys) if options.return_weights else None

    for row, query in itertools.product(range(0, rows, depth), range(0, queries, height)):
        r, i = slice(row, row + depth), slice(query, query + height)
        j = mask.reach(r, i) if trims and mask.reach is not None else slice(0, keys)
        if j.start >= j.stop:
            continue
        block = mask.block(r, i)[..., j]
        if is_flash:
            out[r, :, i] = _flash(q[r, :, i], k[r, :, j], v[r, :, j], block, options)
            continue
        offsets = pytorch.span_offsets(inside[r, :, j], bias[r, :, i])
        visible = block if block.dtype == torch.bool else None
        offsets = offsets + block if visible is None else offsets
        gain, span_q = gains.of_block(r, i, j)[:2] if gains else (None, None)
        weights = pytorch.attention_weights(
            q[r, :, i], k[r, :, j], offsets, visible, *options[:3], span_q
        )
        weights = dropout(weights, options.dropout)
        gained = pytorch.with_gains(weights, inside[r, :, j], gain)
        out[r, :, i] = pytorch.weigh_values(gained, v[r, :, j])
        if gains is not None:
            share[r, :, i] = pytorch.shares(weights, inside[r, :, j])
        if all_weights is not None:
            all_weights[r, :, i, j] = weights
    return Attended(out, share, all_weights)
