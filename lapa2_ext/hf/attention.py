"""The attention function that a steered model runs.

A forward pass is biased only if it carries a `Step`. So guidance, a draft model and another model
that shares the config all pass through here unbiased.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from lapa2_ext.control.boosts import Feedback
from lapa2_ext.ops import feedback, pytorch
from lapa2_ext.ops.attention import biased_attention
from lapa2_ext.ops.feedback import Rule

NAME = "lapa2"  # transformers treats names that contain "flash" or "sdpa" specially
STEP = "lapa2_step"  # the keyword of `forward` that carries the Step

_QUERIES_AT_ONCE = 512  # bounds the memory of the dense path


@dataclass
class Step:
    """The bias of one forward pass. What changes from pass to pass is read from tensors, so that
    a compiled model is not compiled again."""

    spans: Tensor  # [rows, n, 2], in slots of the whole sequence
    bias: Tensor | None  # [rows, queries, n]; None leaves the pass to SDPA
    end: Tensor  # int32 [rows]: the slots so far, these queries included
    layers: tuple[int, ...] | None
    decoding: bool  # the queries see what the last of them sees, cut causally
    wants_weights: bool
    feedback: Feedback | None = None
    layer_count: int = 1
    seen: list[tuple[int | None, int]] = field(default_factory=list)  # (layer, its keys)
    _placed: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def require_used(self, model_name: str) -> None:
        """After the pass: raise unless it reached the attention of every chosen layer."""
        if not self.seen:
            raise RuntimeError(
                f"{model_name} cannot be steered: "
                "it does not hand the keywords of `forward` to the attention interface"
            )
        if missed := set(self.layers or ()) - {layer for layer, _ in self.seen}:
            raise RuntimeError(f"layers {sorted(missed)} of {model_name} have no attention to bias")

    def biases(self, layer: int | None) -> bool:
        return self.layers is None or layer in self.layers

    def rule(self, layer: int | None, queries: slice | None = None) -> Rule | None:
        """The closed loop of this layer, for all queries or some."""
        if self.feedback is None or not self.biases(layer):
            return None
        loop = self.feedback if queries is None else self.feedback.of(queries)
        required = self.layers is not None or self.layer_count == 1 or layer is None
        return functools.partial(
            loop.bias, depth=(layer or 0) / self.layer_count, required=required
        )

    def place(self, key: Tensor) -> tuple[Tensor, Tensor]:
        """The spans and the length among a layer's keys, on that layer's device.

        A cache with fewer keys than slots is a sliding one, and has dropped the oldest. One with
        more is preallocated, and has an unused tail.
        """
        if torch.compiler.is_compiling():
            return self._place(key.shape[2], key.device)
        kind = (key.shape[2], key.device)
        if kind not in self._placed:
            self._placed[kind] = self._place(*kind)
        return self._placed[kind]

    def _place(self, keys: int, device: torch.device) -> tuple[Tensor, Tensor]:
        dropped = (self.end - keys).clamp(min=0)
        return (self.spans - dropped[:, None, None]).to(device), (self.end - dropped).to(device)


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output as [rows, queries, heads, size], and the weights if they are wanted."""
    step: Step | None = options.pop(STEP, None)
    layer = getattr(module, "layer_idx", None)
    bias = None
    if step is not None:
        step.seen.append((layer, key.shape[2]))
        options["output_attentions"] = step.wants_weights
        bias = None if step.bias is None else step.bias.to(query.device)

    if step is not None and bias is not None:
        spans, kv_len = step.place(key)
        if not step.biases(layer):
            spans, bias = spans[:, :0], bias[..., :0]
        if step.decoding and _suits_the_op(attention_mask, options):
            key_mask = None if attention_mask is None else attention_mask[:, 0, -1, : key.shape[2]]
            arguments: dict[str, Any] = {
                "spans": spans,
                "bias": bias,
                "key_mask": None if key_mask is None else key_mask.expand(len(query), -1),
                "kv_len": kv_len,
                "scale": options.get("scaling"),
                "softcap": options.get("softcap"),
                "sinks": options.get("s_aux"),
            }
            if (rule := step.rule(layer)) is None:
                out = biased_attention(query, key, value, **arguments, return_share=False)
            else:
                out = feedback.attend(query, key, value, rule, **arguments)
            return out.transpose(1, 2).contiguous(), None
        inside = pytorch.span_members(spans, key.shape[2])

        def close_loop(weights: Tensor, queries: slice) -> Tensor:
            rule = step.rule(layer, queries)
            return weights if rule is None else feedback.reweigh(weights, inside[:, 0], rule)

        offsets = pytorch.span_offsets(inside, bias)
        return _dense(module, query, key, value, attention_mask, offsets, options, close_loop)

    if options.get("output_attentions") or options.get("softcap") or _has(options, "s_aux"):
        return _dense(module, query, key, value, attention_mask, None, options)
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)[0], None


def _has(options: dict[str, Any], name: str) -> bool:
    return options.get(name) is not None


def _suits_the_op(mask: Tensor | None, options: dict[str, Any]) -> bool:
    if options["output_attentions"] or options.get("dropout") or _has(options, "position_bias"):
        return False
    return mask is None or (mask.dtype == torch.bool and mask.shape[1] == 1)


def _dense(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    offsets: Tensor | None,
    options: dict[str, Any],
    adjust: Callable[[Tensor, slice], Tensor] = lambda weights, _: weights,
) -> tuple[Tensor, Tensor | None]:
    """Attention under any mask, for what neither the op nor SDPA can express."""
    queries, keys = query.shape[2], key.shape[2]
    is_causal = options["is_causal"] if _has(options, "is_causal") else module.is_causal
    if mask is None and queries > 1 and is_causal:  # no mask stands for SDPA's own causal one
        mask = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=query.device).tril()
    visible = mask if mask is not None and mask.dtype == torch.bool else None
    for term in (mask if visible is None else None, options.get("position_bias")):
        if term is not None:
            offsets = term if offsets is None else offsets + term

    outputs, all_weights = [], []
    for first in range(0, queries, _QUERIES_AT_ONCE):
        part = slice(first, first + _QUERIES_AT_ONCE)
        weights = pytorch.attention_weights(
            query[:, :, part],
            key,
            None if offsets is None else offsets.expand(-1, -1, queries, -1)[:, :, part],
            None if visible is None else visible.expand(-1, -1, queries, -1)[:, :, part],
            options.get("scaling"),
            options.get("softcap"),
            options.get("s_aux"),
        )
        weights = adjust(weights, part)
        if options.get("dropout"):
            weights = torch.nn.functional.dropout(weights, options["dropout"])
        outputs.append(pytorch.weigh_values(weights, value).transpose(1, 2))
        if options.get("output_attentions"):
            all_weights.append(weights.to(query.dtype))
    out = torch.cat(outputs, dim=1).contiguous()
    return out, torch.cat(all_weights, dim=2) if all_weights else None
