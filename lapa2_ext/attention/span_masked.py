"""A guided decode step, in which each token also has a span-masked query."""

import dataclasses

import torch
from torch import Tensor

from lapa2_ext.attention.attend import layer_attention
from lapa2_ext.attention.metadata import AttentionMetadata
from lapa2_ext.ops.prefill import Options


def guided_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    metadata: AttentionMetadata,
    masked: AttentionMetadata,
    layer: int | None,
    mask: Tensor | None,
    options: Options,
) -> Tensor:
    """`q` and the result are [rows, heads, 2, head_dim]. Both queries are at one position, and see
    what `mask` lets the first one see.

    To the kernel the second is one more head of the same group, so the cache is read once.
    """
    (rows, heads, _, _), mask = q.shape, None if mask is None else mask[:, :, :1]
    if metadata.closes_loop(layer) or (mask is not None and mask.shape[1] > 1):
        pairs = zip(q.split(1, dim=2), (metadata, masked), strict=True)
        return torch.cat(
            [layer_attention(x, k, v, y, layer, mask, options)[0] for x, y in pairs], dim=2
        )

    def side_by_side(own: Tensor, of_masked: Tensor) -> Tensor:
        both = [x.expand(-1, heads, -1, -1) for x in (own, of_masked)]
        return torch.stack(both, dim=2).flatten(1, 2)

    placed = metadata.for_cache(k)
    bias = side_by_side(placed.bias_of(layer, v), masked.for_cache(k).bias_of(layer, v))
    gains = None
    if placed.gains is not None and (gain := placed.gain_of(layer)) is not None:
        gains = dataclasses.replace(placed.gains, gain=side_by_side(gain, torch.ones_like(gain)))
    if options.sinks is not None:
        options = options._replace(sinks=options.sinks.repeat_interleave(2))
    both = dataclasses.replace(masked, bias=bias, gains=gains)
    out, _ = layer_attention(q.reshape(rows, 2 * heads, 1, -1), k, v, both, layer, mask, options)
    return out.reshape(rows, heads, 2, -1)
