"""Length-aware cross-attention (Liu, Jia and Zhu 2022).

For a target of l tokens, the budget at the decoder's step t = 1, 2, ... is b = max(l + 1 - t, 1).
In every layer and head, the b source tokens with the highest logits get ln b, and the source's end
token gets ln(l + 1 - b). So the attention moves from the content to the end as the budget runs out.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lapa2_ext.hf import attention, patches

_NAME = "laam"


@dataclass
class _Plan:
    lengths: Tensor  # [rows]: l
    ends: Tensor  # [rows]: where the source's end token is
    longest: int
    steps: int = 0  # so far, these queries included
    used: bool = False

    def bias(self, logits: Tensor) -> Tensor:
        """For `logits` of [rows * beams, heads, queries, keys], in which padding is lowest."""
        rows, heads, queries, keys = logits.shape
        length, end = (
            x.to(logits.device).repeat_interleave(rows // len(x))[:, None, None, None]
            for x in (self.lengths, self.ends)
        )
        first = self.steps - queries
        done = torch.arange(first, self.steps, device=logits.device)[:, None]
        budget = (length - done).clamp(min=1)
        top = logits.topk(min(max(self.longest - first, 1), keys)).indices
        boost = budget.log() * (torch.arange(top.shape[3], device=logits.device) < budget)
        bias = torch.zeros_like(logits).scatter_(3, top, boost.expand_as(top))
        column = (rows, heads, queries, 1)
        return bias.scatter_add_(3, end.expand(column), (length + 1 - budget).log().expand(column))


_plan: ContextVar[_Plan | None] = ContextVar("laam", default=None)


@contextlib.contextmanager
def length_aware(
    model: PreTrainedModel, lengths: Sequence[int], source_lengths: Sequence[int]
) -> Iterator[None]:
    """Biases this thread's passes. Both lengths count special tokens; padding is on the right."""
    plan = _Plan(torch.tensor(lengths), torch.tensor(source_lengths) - 1, max(lengths))
    token = _plan.set(plan)
    try:
        with patches.attention_of(model.get_decoder().config, _NAME, _attention):
            yield
    finally:
        _plan.reset(token)
    if not plan.used:
        raise ValueError(
            f"{type(model).__name__} cannot take the length bias: "
            "its decoder does not use the attention interface of transformers"
        )


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    plan = _plan.get()
    if plan is None or not getattr(module, "is_decoder", False):
        return attention.attention(module, query, key, value, mask, **options)
    if module.is_causal:  # it runs before its layer's cross-attention, with a key for each step
        plan.steps = key.shape[2]
        return attention.attention(module, query, key, value, mask, **options)

    plan.used = True
    with torch.autocast(query.device.type, enabled=False):  # half precision would tie the logits
        logits = query.float() * (options.get("scaling") or query.shape[3] ** -0.5) @ key.float().mT
    if options.get("position_bias") is not None:
        logits = logits + options["position_bias"]
    if mask is not None:
        logits = logits.masked_fill(~mask, -torch.inf)
    weights = (logits + plan.bias(logits.detach())).softmax(dim=3).to(value.dtype)
    weights = torch.nn.functional.dropout(weights, options.get("dropout", 0.0))
    return (weights @ value).transpose(1, 2).contiguous(), weights
