"""One layer's attention under a pass's metadata, with the closed loop.

A closed loop's bias b depends on its span's share p in the same call, and multiplies the span's
weights by e^b. So the result is the one without it, moved by w / (1 + w) towards the attention over
the spans alone, where w is the sum of p (e^b - 1). The KV cache is read once and the spans twice,
and no state is carried from step to step. Spans that are not separable take a second full pass.
"""

import torch
from torch import Tensor

from lapa2_ext.attention.metadata import AttentionMetadata
from lapa2_ext.ops import prefill
from lapa2_ext.ops.attention import biased_attention
from lapa2_ext.ops.prefill import Attended, MaskBlocks, Options
from lapa2_ext.ops.pytorch import span_members

_PLAIN = Options()


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    metadata: AttentionMetadata | None,
    layer: int | None,
    mask: Tensor | MaskBlocks | None = None,
    options: Options = _PLAIN,
) -> tuple[Tensor, Tensor | None]:
    """The output as [rows, heads, queries, head_dim], and the weights if they are wanted.

    `mask` broadcasts to [rows, heads, queries, keys]. With none, a decode pass is causal from the
    end of the keys, and a prefill from their start. With no metadata there is no bias.
    """
    if metadata is None:
        blocks = prefill.blocks_of(mask, q, k) if isinstance(mask, Tensor) else mask
        no_span = k.new_zeros(len(k), 0, k.shape[2], dtype=torch.bool), q[:, :1, :, :0].float()
        return prefill.attend(q, k, v, *no_span, blocks, options)[::2]
    metadata = metadata.for_cache(k.shape[2], q.device)
    one_key_mask = mask is None or (isinstance(mask, Tensor) and _is_boolean(mask))
    suits_the_op = one_key_mask and not (options.return_weights or options.dropout)
    if metadata.decoding and not suits_the_op and mask is None:
        last_key = metadata.kv_len[:, None] + torch.arange(-q.shape[2], 0, device=q.device)
        mask = torch.arange(k.shape[2], device=q.device) <= last_key[:, None, :, None]
    path = _Decode if metadata.decoding and suits_the_op else _Prefill
    run = path(q, k, v, metadata, mask, options)
    bias = metadata.bias if metadata.biases(layer) else metadata.bias[..., :0]

    out, share, weights = run.over_all_keys(bias)
    if not metadata.closes_loop(layer):
        return out, weights
    share = share[..., : metadata.looped.shape[1]]
    if (extra := metadata.feedback(share, layer)) is None:
        return out, weights
    if not (metadata.separable and run.can_isolate_spans):
        out, _, weights = run.over_all_keys(_added(bias, extra))
        return out, weights

    gain = extra.expm1()
    if gain.shape[3] > 1:  # each span counts by its gain
        bias = _added(bias, gain.abs().log().where(metadata.looped[:, None, None], 0))
    w = (share * gain).sum(dim=3, keepdim=True)
    return run.towards_spans(out, bias, (w / (1 + w).clamp(min=1e-6)).to(out.dtype)), None


def _is_boolean(mask: Tensor) -> bool:
    return mask.dtype == torch.bool and mask.shape[1] == 1


def _added(bias: Tensor, to_first_spans: Tensor) -> Tensor:
    others = bias.shape[3] - to_first_spans.shape[3]
    return bias + (
        torch.nn.functional.pad(to_first_spans, (0, others)) if others else to_first_spans
    )


def _looped_keys(metadata: AttentionMetadata, keys: int) -> Tensor:
    """bool [rows, keys]"""
    inside = span_members(metadata.spans[:, : metadata.looped.shape[1]], keys)
    return (inside & metadata.looped[..., None]).any(dim=1)


class _Decode:
    """A few queries, through the kernels. Nothing here waits for the device."""

    can_isolate_spans = True

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        metadata: AttentionMetadata,
        mask: Tensor | MaskBlocks | None,
        options: Options,
    ) -> None:
        self._q, self._k, self._v, self._metadata, self._options = q, k, v, metadata, options
        self._key_mask = None
        if isinstance(mask, Tensor):
            self._key_mask = mask[:, 0, -1, : k.shape[2]].expand(len(q), -1)

    def over_all_keys(self, bias: Tensor) -> Attended:
        kv_len, sinks = self._metadata.kv_len, self._options.sinks
        return Attended(*self._op(bias, self._key_mask, kv_len, sinks))

    def towards_spans(self, out: Tensor, bias: Tensor, fraction: Tensor) -> Tensor:
        visible, kv_len = self._metadata.once("spans alone", self._spans_alone)
        visible = visible if self._key_mask is None else visible & self._key_mask
        return out.lerp(self._op(bias, visible, kv_len, None)[0], fraction)

    def _spans_alone(self) -> tuple[Tensor, Tensor]:
        x = self._metadata
        last_stop = (x.spans[:, : x.looped.shape[1], 1] * x.looped).amax(dim=1)
        kv_len = torch.minimum(last_stop + (self._q.shape[2] - 1), x.kv_len)
        return _looped_keys(x, self._k.shape[2]), kv_len

    def _op(
        self,
        bias: Tensor,
        key_mask: Tensor | None,
        kv_len: Tensor,
        sinks: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        return biased_attention(
            *(self._q, self._k, self._v),
            spans=self._metadata.spans[:, : bias.shape[3]],
            bias=bias.expand(-1, self._q.shape[1], -1, -1),
            key_mask=key_mask,
            kv_len=kv_len,
            scale=self._options.scale,
            softcap=self._options.softcap,
            sinks=sinks,
            return_share=True,
        )


class _Prefill:
    """Any number of queries under any mask."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        metadata: AttentionMetadata,
        mask: Tensor | MaskBlocks | None,
        options: Options,
    ) -> None:
        self._q, self._k, self._v, self._metadata, self._options = q, k, v, metadata, options
        self._inside = span_members(metadata.spans, k.shape[2])
        additive = isinstance(mask, Tensor) and not _is_boolean(mask)
        self.can_isolate_spans = not (
            additive or options.return_weights or options.dropout or torch.compiler.is_compiling()
        )
        self._mask = prefill.blocks_of(mask, q, k) if isinstance(mask, Tensor) else mask

    def over_all_keys(self, bias: Tensor) -> Attended:
        inside = self._inside[:, : bias.shape[3]]
        return prefill.attend(self._q, self._k, self._v, inside, bias, self._mask, self._options)

    def towards_spans(self, out: Tensor, bias: Tensor, fraction: Tensor) -> Tensor:
        """Only the spans' keys are gathered, and only for the queries from the first biased one."""
        moved = fraction.ne(0).any(dim=(0, 1, 3)).nonzero()
        if not len(moved):
            return out
        first, member = int(moved[0]), _looped_keys(self._metadata, self._k.shape[2])
        order = member.argsort(dim=1, descending=True, stable=True)[:, : int(member.sum(1).max())]

        def gathered(x: Tensor, dim: int, rows: slice = slice(None)) -> Tensor:
            return x.take_along_dim(order[rows, None, None].movedim(3, dim), dim)

        def mask(rows: slice, queries: slice) -> Tensor:
            visible = gathered(member[rows, None, None], 3, rows)
            if self._mask is None:  # a biased query lies past its span
                return visible
            own = slice(first + queries.start, first + queries.stop)
            return visible & gathered(self._mask(rows, own), 3, rows)

        alone = prefill.attend(
            *(self._q[:, :, first:], gathered(self._k, 2), gathered(self._v, 2)),
            *(gathered(self._inside[:, None], 3)[:, 0], bias[:, :, first:], mask),
            self._options._replace(sinks=None),
            mask_keys=0 if self._mask is None else self._k.shape[2],
        )
        later = out[:, :, first:].lerp(alone.out, fraction[:, :, first:])
        return torch.cat([out[:, :, :first], later], dim=2)
