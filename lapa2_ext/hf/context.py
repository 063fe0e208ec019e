"""What one forward pass carries to its attention layers."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lapa2_ext.attention.metadata import AttentionMetadata
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.hf.trace import LayerInputs, Trace

CONTEXT = "lapa2_context"  # the keyword of `forward` that carries the ForwardContext


@dataclass(frozen=True)
class ForwardContext:
    """The layers only read it. All that they have to report goes to its trace."""

    metadata: AttentionMetadata
    trace: Trace
    wants_weights: bool = False
    keywords: Collection[str] = ()  # of `forward`, which hands on those that it does not use
    is_probe: bool = False  # each token attends to itself alone
    # With guidance, a decode step holds each token's span-masked query too. After any other pass,
    # those queries get a pass of their own, which borrows each layer's keys and values.
    span_masked: AttentionMetadata | None = None
    guidance: SpanTable | None = None
    borrowed: tuple[LayerInputs, ...] = ()

    @classmethod
    def of(
        cls,
        table: SpanTable,
        metadata: AttentionMetadata,
        is_from_cache: Callable[[Tensor], bool] | None = None,
        **others: Any,
    ) -> "ForwardContext":
        """For a pass that holds no span-masked query."""
        trace = Trace(keeps_inputs=table.is_guided, is_from_cache=is_from_cache)
        return cls(metadata, trace, guidance=table if table.is_guided else None, **others)


class _Running(threading.local):
    context: ForwardContext | None = None


_running = _Running()


def context_in(keywords: dict[str, Any]) -> ForwardContext | None:
    """Takes it out of an attention function's keywords. Some models do not hand those on, so the
    thread holds the context too, except within compiled code."""
    context: ForwardContext | None = keywords.pop(CONTEXT, None)
    return context if context is not None or torch.compiler.is_compiling() else _running.context


@contextlib.contextmanager
def holding(context: ForwardContext | None) -> Iterator[None]:
    """For a pass that may not go through the hooks of `tracking`."""
    if torch.compiler.is_compiling():
        yield
        return
    outer, _running.context = _running.context, context
    try:
        yield
    finally:
        _running.context = outer


@contextlib.contextmanager
def tracking(model: nn.Module) -> Iterator[None]:
    """Within this, a thread holds the context of each of the model's passes while that runs."""

    def hold(_: nn.Module, args: object, keywords: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            _running.context = keywords.get(CONTEXT)

    with (
        model.register_forward_pre_hook(hold, with_kwargs=True),
        model.register_forward_hook(lambda *_: hold(model, (), {}), always_call=True),
    ):
        yield
