"""Guidance in a model. A token's span-masked query passes through every layer at the same position.
It reads the same keys and values, less the spans', and its own are thrown away.
"""

from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from lapa2_ext import overrides
from lapa2_ext.control.guidance import guided
from lapa2_ext.hf.context import CONTEXT, ForwardContext, holding
from lapa2_ext.hf.trace import Trace

_BLOCK = 16  # tokens that are guided at a time, as that takes several copies of their logits


def guiding(model: nn.Module) -> AbstractContextManager[None]:
    """Within this, the transformers `model` guides each pass whose context asks for it."""

    def hook() -> Any:
        return model.register_forward_hook(_add_guidance, with_kwargs=True)

    return overrides.shared(model, "guidance", hook)


def _add_guidance(model: nn.Module, args: object, inputs: dict[str, Any], out: Any) -> None:
    """The span-masked queries of the tokens that have logits take a pass of their own, over the
    keys and values that each layer has just seen."""
    context: ForwardContext | None = inputs.get(CONTEXT)
    if context is None or not context.trace.inputs or context.guidance is None:
        return
    table, lent = context.guidance, tuple(context.trace.inputs)
    context.trace.inputs.clear()
    count, kv_len = out.logits.shape[1], context.metadata.kv_len
    name = "input_ids" if inputs.get("inputs_embeds") is None else "inputs_embeds"
    positions = inputs.get("position_ids")
    if positions is None:
        positions = table.lengths_of(kv_len, count) - 1
    metadata = table.span_masked(kv_len, count, context.metadata.decoding)
    borrowing = ForwardContext(metadata, Trace(), borrowed=lent)
    with holding(borrowing):
        masked_logits = model.forward(
            **{name: inputs[name][:, -count:], CONTEXT: borrowing},
            position_ids=positions[..., -count:],
            use_cache=False,
            return_dict=True,
        ).logits
    strength, out.logits = (
        table.guidance[:, None, None].to(masked_logits.device),
        out.logits.float(),
    )
    for own, other in zip(out.logits.split(_BLOCK, 1), masked_logits.split(_BLOCK, 1), strict=True):
        own.copy_(guided(own, other, strength))
