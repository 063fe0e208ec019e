"""One layer's attention under a pass's metadata, with the closed loop.

A closed loop's bias b depends on its span's share p in the same call, and multiplies the span's
weights by e^b. So the result is the one without it, moved by w / (1 + w) towards the attention over
the spans alone, where w is the sum of p (e^b - 1). The KV cache is read once and the spans twice,
and no state is carried from step to step. Spans that are not separable take a second full pass.
In a decode step the op does all that itself for `HeadFloor`, and the calibrated heads' work too.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lapa2_ext.attention.metadata import AttentionMetadata, Launch, fields_of
from lapa2_ext.ops import attention, causal_prefill, lowering, prefill
from lapa2_ext.ops.inputs import Inputs, LayerTensors, dense_rows
from lapa2_ext.ops.mask_blocks import MaskBlocks, blocks_of
from lapa2_ext.ops.prefill import Attended, Options
from lapa2_ext.ops.prepared import repeatable
from lapa2_ext.ops.pytorch import SpanQuery, span_members

_PLAIN = Options()


def layer_attention(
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
    if not q.is_meta and torch.is_autocast_enabled(
        device := q.device.type
    ):  # as it would treat SDPA
        dtype = q.dtype if q.dtype is torch.float64 else torch.get_autocast_dtype(device)
        with torch.autocast(device, enabled=False):
            return layer_attention(
                q.to(dtype), k.to(dtype), v.to(dtype), metadata, layer, mask, options
            )
    if metadata is None:
        out, _, weights = prefill.unbiased_attention(q, k, v, blocks_of(mask, q, k), options)
        return out, weights
    kind = None
    if metadata.decoding and not (torch.compiler.is_compiling() or torch.is_grad_enabled()):
        kind = metadata.kind_of(layer), q.shape, k.shape, v.shape, q.dtype, k.device, mask, options
        if (known := metadata.launches.get(kind)) is not None:
            return known(q, k, v), None
    launches, metadata = metadata.launches, metadata.for_cache(k)
    is_additive = isinstance(mask, Tensor) and (mask.dtype != torch.bool or mask.shape[1] > 1)
    is_plain = not (is_additive or options.return_weights or options.dropout)

    run: _Decode | _Prefill
    if metadata.decoding and is_plain and (mask is None or isinstance(mask, Tensor)):
        run = _Decode(q, k, v, metadata, layer, options, mask)
        if (launch := run.as_one_launch()) is not None:
            if kind is not None:
                launches[kind] = launch
            return launch(q, k, v), None
    else:
        if (pages := metadata.pages) is not None:
            k, v = (lowering.gathered(x, pages.block_table) for x in (k, v))
            metadata = replace(metadata, pages=None)
        if metadata.decoding and mask is None:
            last_key = metadata.kv_len[:, None] + torch.arange(-q.shape[2], 0, device=q.device)
            mask = torch.arange(k.shape[2], device=q.device) <= last_key[:, None, :, None]
        run = _Prefill(q, k, v, metadata, layer, options, blocks_of(mask, q, k))
        is_plain &= not torch.compiler.is_compiling()  # gathering the spans waits for the device
        is_plain &= metadata.gains is None and metadata.recorder is None

    bias = metadata.bias_of(layer, v) if metadata.biases(layer) else metadata.bias[..., :0]
    bias = bias if metadata.recorder is None else metadata.recorder.adjusted(bias)
    (out, share, weights), extra = run.over_all_keys(bias), None
    if metadata.closes_loop(layer):
        extra = metadata.feedback(share[..., : metadata.has_feedback.shape[1]], layer)
    if extra is not None and not (metadata.separable and is_plain):
        bias, extra = _added(bias, extra), None
        out, share, weights = run.over_all_keys(bias)
    if metadata.recorder is not None:
        metadata.recorder.read(share, bias, metadata.gain_of(layer))
    if extra is None:
        return out, weights

    gain = extra.expm1()
    if gain.shape[3] > 1:  # each span counts by its gain
        bias = _added(bias, gain.abs().log().where(metadata.has_feedback[:, None, None], 0))
    w = (share[..., : gain.shape[3]] * gain).sum(dim=3, keepdim=True)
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
    layer: int | None
    options: Options

    def feedback_keys(self) -> Tensor:
        """bool [rows, keys]"""
        spans, has_feedback = self.metadata.spans, self.metadata.has_feedback
        members = span_members(spans[:, : has_feedback.shape[1]], self.metadata.keys_in(self.k))
        return (members & has_feedback[..., None]).any(dim=1)


@dataclass
class _Decode(_Pass):
    """A few queries, through the kernels. Nothing here waits for the device."""

    mask: Tensor | None

    def as_one_launch(self) -> Launch | None:
        """For every layer of this kind. None if it has a closed loop that the op does not know."""
        x, layer = self.metadata, self.layer
        if x.floors is None and x.closes_loop(layer):
            return None
        of_pass = self._steering(x.bias if x.biases(layer) else x.bias[..., :0])
        if x.biases(layer) and x.floors is not None:
            of_pass["floors"] = x.floors
        if x.biases(layer) and x.heads is not None:
            of_pass |= {"gate_inputs": x.heads.phase, "gate_gains": x.heads.boosts}
        first = self._inputs(of_pass, **self._visible())
        if torch.compiler.is_compiling():
            return lambda *_: attention.call_op(first)[0]
        call, (_, _, _, bias, gain, span_q, *others) = repeatable(first), LayerTensors.of(first)
        shift = None if span_q is None else x.shift_of(layer)

        def launch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            own = dense_rows(q), k, v, bias, gain, shift and shift(q)
            return call(LayerTensors._make([*own, *others]))[0]

        return launch

    def over_all_keys(self, bias: Tensor) -> Attended:
        return self._op(self._steering(bias), **self._visible(), return_share=True)

    def towards_spans(self, out: Tensor, bias: Tensor, fraction: Tensor) -> Tensor:
        visible, kv_len = self.metadata.once("spans alone", self._spans_alone)
        if (key_mask := self._visible().get("key_mask")) is not None:
            visible = visible & key_mask
        # The rows' spans may differ, so this mask breaks the promise of a shared prefix.
        alone = {"key_mask": visible, "kv_len": kv_len, "sinks": None, "shared_prefix": 0}
        return out.lerp(self._op(self._steering(bias), **alone).out, fraction)

    def _spans_alone(self) -> tuple[Tensor, Tensor]:
        x = self.metadata
        last_stop = (x.spans[:, : x.has_feedback.shape[1], 1] * x.has_feedback).amax(dim=1)
        return self.feedback_keys(), torch.minimum(last_stop + (self.q.shape[2] - 1), x.kv_len)

    def _steering(self, bias: Tensor) -> dict[str, Tensor]:
        spans, gains = self.metadata.spans[:, : bias.shape[3]], self.metadata.gains
        arguments = {"spans": spans, "bias": bias.expand(-1, self.q.shape[1], -1, -1)}
        if gains is None or not bias.shape[3]:
            return arguments
        return arguments | {"gain": gains.gain.squeeze(1), "span_q_mask": gains.is_shifted}

    def _visible(self) -> dict[str, Tensor]:
        """With `kv_start`, the kernels spend no split on padding or on what has left a window."""

        def from_mask() -> dict[str, Tensor]:
            if self.mask is None:
                return {}
            key_mask = self.mask[:, 0, -1, :keys].expand(len(self.q), -1)
            return {"key_mask": key_mask, "kv_start": key_mask.max(dim=1).indices.int()}

        keys = self.metadata.keys_in(self.k)
        return self.metadata.once(("visible", self.mask), from_mask)

    def _op(self, of_pass: dict[str, Tensor], **arguments: Any) -> Attended:
        return Attended(*attention.call_op(self._inputs(of_pass, **arguments)))

    def _inputs(self, of_pass: dict[str, Tensor], **arguments: Any) -> Inputs:
        x, layer, (scale, softcap, sinks, *_) = self.metadata, self.layer, self.options
        steering = x.layers.steering_of(layer, x.heads.weights[layer or 0] if x.heads else None)
        span_q = x.span_q_of(layer, self.q) if "gain" in of_pass else None
        usual = steering.arguments(of_pass, span_q)
        usual |= {"kv_len": x.kv_len, "scale": scale, "softcap": softcap, "sinks": sinks}
        if x.pages is not None:
            usual |= fields_of(x.pages)
        return Inputs(self.q, self.k, self.v, **usual | arguments)


@dataclass
class _Prefill(_Pass):
    """Any number of queries under any mask."""

    mask: MaskBlocks | None

    def over_all_keys(self, bias: Tensor) -> Attended:
        x, gains = self.metadata, None
        is_causal = self.mask is None or self.mask.causal is not None
        if (
            is_causal
            and bias.shape[3]
            and causal_prefill.has_kernel(self.q, self.v, bias, self.options)
        ):
            return self._through_the_op(bias)
        inside = span_members(x.spans[:, : bias.shape[3]], self.k.shape[2])
        if x.gains is not None and x.layers.include(self.layer):
            span_q = SpanQuery.of(x.span_q_of(self.layer, self.q), x.gains.is_shifted, inside)
            gains = prefill.Gains(x.gains.gain, span_q, not (x.has_bias or x.loops or x.recorder))
        q, k, v = self.q, self.k, self.v
        return prefill.prefill_attention(
            q, k, v, inside, bias, self.mask, self.options, gains=gains
        )

    def _through_the_op(self, bias: Tensor) -> Attended:
        x, q = self.metadata, self.q
        attend = causal_prefill.CausalPrefill(q, self.k, self.v, self.mask, self.options, x.spans)
        if x.gains is None or not x.layers.include(self.layer):
            return attend.with_bias(bias)
        gains = {"gain": x.gains.gain.squeeze(1)}
        if (span_q := x.span_q_of(self.layer, q)) is not None:
            gains |= {"span_q": span_q, "span_q_mask": x.gains.is_shifted}
        return attend.with_gains(bias, gains, is_alone=not (x.has_bias or x.loops or x.recorder))

    def towards_spans(self, out: Tensor, bias: Tensor, fraction: Tensor) -> Tensor:
        """Only the spans' keys are gathered, and only for the queries from the first biased one."""
        first, member, order = self.metadata.once("spans' keys", self._spans_keys)
        keys, queries = self.k.shape[2], self.q.shape[2]
        if first == queries:
            return out
        later_mask = None if self.mask is None else self.mask.of_queries(first, queries)

        def mask(rows: slice, queries: slice) -> Tensor:
            visible = member[rows, None, None]  # enough by itself: a biased query is past its span
            if later_mask is not None:
                visible = visible & later_mask.block(rows, queries)
            return visible.take_along_dim(order[rows, None, None], dim=3)

        k, v = (x.take_along_dim(order[:, None, :, None], dim=2) for x in (self.k, self.v))
        inside = span_members(self.metadata.spans, keys).take_along_dim(order[:, None], dim=2)
        q, options = self.q[:, :, first:], self.options._replace(sinks=None)
        alone = prefill.prefill_attention(
            q, k, v, inside, bias[:, :, first:], MaskBlocks(mask), options, keys
        )
        later = out[:, :, first:].lerp(alone.out, fraction[:, :, first:])
        return torch.cat([out[:, :, :first], later], dim=2)

    def _spans_keys(self) -> tuple[int, Tensor, Tensor]:
        """The first biased query, the spans' keys, and their slots. It waits for the device."""
        is_biased = torch.cat([x.active for x in self.metadata.loops]).any(dim=(0, 1))
        member = self.feedback_keys()
        first, most = torch.stack([(is_biased.cumsum(0) == 0).sum(), member.sum(1).max()]).tolist()
        return first, member, member.argsort(dim=1, descending=True, stable=True)[:, :most]
