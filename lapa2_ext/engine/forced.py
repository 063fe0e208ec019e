"""The logits that choose each token of a given continuation, from one pass over it."""

import contextlib
import dataclasses
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lapa2_ext.attention.layers import Layers
from lapa2_ext.attention.share_recorder import ShareRecorder
from lapa2_ext.engine.block_manager import Row
from lapa2_ext.hf import models, patches, support
from lapa2_ext.hf.context import CONTEXT, ForwardContext, holding
from lapa2_ext.hf.cpu_layers import cpu_layers
from lapa2_ext.hf.guidance import guiding
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.tables import span_table
from lapa2_ext.hf.windows import WindowWarning
from lapa2_ext.prompts.requests import Request

if TYPE_CHECKING:
    from lapa2_ext.engine.engine import Engine


def logits(
    engine: "Engine",
    requests: Sequence[Request],
    continuations: Sequence[list[int]],
    recorder: ShareRecorder | None = None,
    keep: bool = False,
) -> list[Tensor]:
    """On the engine's core if that runs the model. With `keep`, later passes share its keys."""
    model, pairs = engine.model, zip(requests, continuations, strict=True)
    rows = [Row(x, x.ids + ids[:-1], x.actions(), 0, len(ids)) for x, ids in pairs]
    longest = max(len(row.tokens) for row in rows)
    if support.unsupported_reason(model) or support.unsupported_length(model, longest):
        return without_cache(model, requests, continuations, engine.layers, recorder)
    return engine.core.read(rows, recorder, keep)


def without_cache(
    model: Model,
    requests: Sequence[Request],
    continuations: Sequence[list[int]],
    layers: Layers,
    recorder: ShareRecorder | None = None,
) -> list[Tensor]:
    """It takes gradients, and every kind of model: causality hides the padding on the right."""
    virtual, prompt_lengths = models.virtual_tokens(model), [len(x.ids) for x in requests]
    texts = [request.ids + ids[:-1] for request, ids in zip(requests, continuations, strict=True)]
    width = max(map(len, texts))
    ids = torch.tensor(
        [x + x[-1:] * (width - len(x)) for x in texts], device=models.device_of(model)
    )
    inputs: dict[str, Any] = {"attention_mask": torch.ones_like(ids), "use_cache": False}
    if "logits_to_keep" in inspect.signature(models.base_of(model).forward).parameters:
        kept = width - min(prompt_lengths) + 1
        # Given a count, autograd would copy the frozen output layer for each row.
        last = torch.arange(width - kept, width, device=ids.device)
        inputs["logits_to_keep"] = last if torch.is_grad_enabled() else kept

    with support.taking_turns(model), cpu_layers(model), contextlib.ExitStack() as stack:
        if any(request.spans for request in requests):
            mask = ids.new_ones(len(ids), virtual + width, dtype=torch.bool)
            table, kv_len = span_table(model, requests, mask, layers), mask.sum(dim=1).int()
            queries = models.queries_of(model, width)
            metadata = table.metadata(kv_len, queries, decoding=False, end=virtual + width)
            inputs[CONTEXT] = ForwardContext.of(
                table, dataclasses.replace(metadata, recorder=recorder)
            )
            WindowWarning(model).check(table, kv_len)
            stack.enter_context(holding(inputs[CONTEXT]))
            if table.is_guided:
                stack.enter_context(guiding(models.base_of(model)))
        if CONTEXT in inputs or support.unsupported_reason(model) is None:
            stack.enter_context(patches.our_attention(model))
        found = model(input_ids=ids, **inputs).logits
    if CONTEXT in inputs:
        inputs[CONTEXT].trace.require_used(type(models.base_of(model)).__name__, table)
    starts = (length - 1 + found.shape[1] - width for length in prompt_lengths)
    own = zip(found, starts, continuations, strict=True)
    return [row[start : start + len(continuation)] for row, start, continuation in own]
