"""A steered prefill on a GPU, under a causal mask: stock attention for the queries that are not
steered, and one call of the op for the others."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lapa2_ext.ops import attention, kernels, prefill, triton_backend
from lapa2_ext.ops.inputs import Inputs
from lapa2_ext.ops.mask_blocks import CausalMask, MaskBlocks
from lapa2_ext.ops.prefill import Attended, Options


def has_kernel(q: Tensor, v: Tensor, bias: Tensor, options: Options) -> bool:
    """The op's gradient would take memory that is quadratic in the length."""
    if not is_on_gpu(q) or torch.is_grad_enabled() or options.dropout or options.return_weights:
        return False
    fits = max(q.shape[3], v.shape[3]) <= triton_backend.MAX_HEAD_SIZE and q.dtype in kernels.DTYPES
    return fits and bias.shape[3] <= triton_backend.MAX_SPANS


def is_on_gpu(q: Tensor) -> bool:
    """Meta tensors take the same way, so that its work can be counted anywhere."""
    if torch.compiler.is_compiling():
        return False
    return q.is_meta or (q.is_cuda and triton_backend.device_obstacle(q.device) is None)


class CausalPrefill(NamedTuple):
    """The first arguments of `prefill_attention`, and the op's `spans`."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: MaskBlocks | None
    options: Options
    spans: Tensor

    def with_bias(self, bias: Tensor) -> Attended:
        return self._of_queries(0, self.q.shape[2], bias, return_share=True)

    def with_gains(self, bias: Tensor, gains: dict[str, Tensor], is_alone: bool) -> Attended:
        """`gains` are the op's arguments for the last queries. If they are alone, no query has a
        bias, and no share is wanted."""
        q, k, v, mask, options, _ = self
        queries = q.shape[2]
        first = queries - gains["gain"].shape[-2]
        last = self._of_queries(first, queries, bias, return_share=not is_alone, **gains)
        if not first:
            return last
        if is_alone and options.suit_flash:  # a cut of the queries would need a mask of its own
            whole = prefill.unbiased_attention(q, k, v, mask, options)
            whole.out[:, :, first:] = last.out
            return whole
        earlier = self._of_queries(0, first, bias, return_share=not is_alone)
        return Attended(*(torch.cat(x, dim=2) for x in zip(earlier[:2], last[:2], strict=True)))

    def _of_queries(self, first: int, stop: int, bias: Tensor, **others: Any) -> Attended:
        q, k, v, mask, (scale, softcap, sinks, *_), spans = self
        end, real, window = (mask and mask.causal) or CausalMask(q.shape[2])
        keys = end - (q.shape[2] - stop)  # up to the last of these queries
        others |= {"scale": scale, "softcap": softcap, "sinks": sinks, "window": window}
        inputs = Inputs(
            *(q[:, :, first:stop], k[:, :, :keys], v[:, :, :keys], spans[:, : bias.shape[3]]),
            bias[:, :, first:stop].expand(-1, q.shape[1], -1, -1),
            None if real is None else real[:, :keys].to(q.device),
            **others,
        )
        return Attended(*attention.call_op(inputs))
