"""One layer's attention under a pass's metadata, with the closed loop.

A closed loop's bias b depends on its span's share p in the same call, and multiplies the span's
weights by e^b. So the result is the one without it, moved by w / (1 + w) towards the attention over
the spans alone, where w is the sum of p (e^b - 1). The KV cache is read once and the spans twice,
and no state is carried from step to step. Spans that are not separable take a second full pass.
"""

from dataclasses import dataclass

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
        no_span = k.new_zeros(len(k), 0, k.shape[2], dtype=torch.bool), q[:, :1, :, :0].float()
        out, _, weights = prefill.attend(q, k, v, *no_span, prefill.blocks_of(mask, q, k), options)
        return out, weights
    metadata = metadata.for_cache(k.shape[2], q.device)
    bias = metadata.bias_of(layer, v) if metadata.biases(layer) else metadata.bias[..., :0]
    is_additive = isinstance(mask, Tensor) and (mask.dtype != torch.bool or mask.shape[1] > 1)
    is_plain = not (is_additive or options.return_weights or options.dropout)

    run: _Decode | _Prefill
    if metadata.decoding and is_plain and (mask is None or isinstance(mask, Tensor)):
        key_mask = None if mask is None else mask[:, 0, -1, : k.shape[2]].expand(len(q), -1)
        run = _Decode(q, k, v, metadata, options, key_mask)
    else:
        if metadata.decoding and mask is None:
            last_key = metadata.kv_len[:, None] + torch.arange(-q.shape[2], 0, device=q.device)
            mask = torch.arange(k.shape[2], device=q.device) <= last_key[:, None, :, None]
        run = _Prefill(q, k, v, metadata, options, prefill.blocks_of(mask, q, k))
        is_plain &= not torch.compiler.is_compiling()  # gathering the spans waits for the device

    out, share, weights = run.over_all_keys(bias)
    if not metadata.closes_loop(layer):
        return out, weights
    share = share[..., : metadata.looped.shape[1]]
    if (extra := metadata.feedback(share, layer)) is None:
        return out, weights
    if not (metadata.separable and is_plain):
        out, _, weights = run.over_all_keys(_added(bias, extra))
        return out, weights

    gain = extra.expm1()
    if gain.shape[3] > 1:  # each span counts by its gain
        bias = _added(bias, gain.abs().log().where(metadata.looped[:, None, None], 0))
    w = (share * gain).sum(dim=3, keepdim=True)
    return run.towards_spans(out, bias, (w / (1 + w).clamp(min=1e-6)).to(out.dtype)), None


def _added(bias: Tensor, to_first_spans: Tensor) -> Tensor:
    others = bias.shape[3] - to_first_spans.shape[3]
    return bias + (
        torch.nn.functional.pad(to_first_spans, (0, others)) if others else to_first_spans
    )


@dataclass
class _Pass:
    q: Tensor
    k: Tensor
    v: Tensor
    metadata: AttentionMetadata
    options: Options

    def looped_keys(self) -> Tensor:
        """bool [rows, keys]"""
        spans, looped = self.metadata.spans, self.metadata.looped
        return (span_members(spans[:, : looped.shape[1]], self.k.shape[2]) & looped[..., None]).any(
            1
        )


@dataclass
class _Decode(_Pass):
    """A few queries, through the kernels. Nothing here waits for the device."""

    key_mask: Tensor | None

    def over_all_keys(self, bias: Tensor) -> Attended:
        return self._op(bias, self.key_mask, self.metadata.kv_len, self.options.sinks)

    def towards_spans(self, out: Tensor, bias: Tensor, fraction: Tensor) -> Tensor:
        visible, kv_len = self.metadata.once("spans alone", self._spans_alone)
        visible = visible if self.key_mask is None else visible & self.key_mask
        return out.lerp(self._op(bias, visible, kv_len, None).out, fraction)

    def _spans_alone(self) -> tuple[Tensor, Tensor]:
        x = self.metadata
        last_stop = (x.spans[:, : x.looped.shape[1], 1] * x.looped).amax(dim=1)
        return self.looped_keys(), torch.minimum(last_stop + (self.q.shape[2] - 1), x.kv_len)

    def _op(
        self, bias: Tensor, key_mask: Tensor | None, kv_len: Tensor, sinks: Tensor | None
    ) -> Attended:
        out, share = biased_attention(
            self.q,
            self.k,
            self.v,
            spans=self.metadata.spans[:, : bias.shape[3]],
            bias=bias.expand(-1, self.q.shape[1], -1, -1),
            key_mask=key_mask,
            kv_len=kv_len,
            scale=self.options.scale,
            softcap=self.options.softcap,
            sinks=sinks,
            return_share=True,
        )
        return Attended(out, share)


@dataclass
class _Prefill(_Pass):
    """Any number of queries under any mask."""

    mask: MaskBlocks | None

    def over_all_keys(self, bias: Tensor) -> Attended:
        inside = span_members(self.metadata.spans[:, : bias.shape[3]], self.k.shape[2])
        return prefill.attend(self.q, self.k, self.v, inside, bias, self.mask, self.options)

    def towards_spans(self, out: Tensor, bias: Tensor, fraction: Tensor) -> Tensor:
        """Only the spans' keys are gathered, and only for the queries from the first biased one."""
        moved = fraction.ne(0).any(dim=(0, 1, 3)).nonzero()
        if not len(moved):
            return out
        first, member, keys = int(moved[0]), self.looped_keys(), self.k.shape[2]
        order = member.argsort(dim=1, descending=True, stable=True)[:, : int(member.sum(1).max())]

        def mask(rows: slice, queries: slice) -> Tensor:
            visible = member[rows, None, None]  # enough by itself: a biased query is past its span
            if self.mask is not None:
                visible = visible & self.mask(
                    rows, slice(first + queries.start, first + queries.stop)
                )
            return visible.take_along_dim(order[rows, None, None], dim=3)

        k, v = (x.take_along_dim(order[:, None, :, None], dim=2) for x in (self.k, self.v))
        inside = span_members(self.metadata.spans, keys).take_along_dim(order[:, None], dim=2)
        q, options = self.q[:, :, first:], self.options._replace(sinks=None)
        alone = prefill.attend(q, k, v, inside, bias[:, :, first:], mask, options, keys).out
        later = out[:, :, first:].lerp(alone, fraction[:, :, first:])
        return torch.cat([out[:, :, :first], later], dim=2)
