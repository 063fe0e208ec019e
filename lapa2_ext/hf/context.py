"""What one forward pass carries to its attention layers, and what they report back."""

import contextlib
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from lapa2_ext.attention.metadata import AttentionMetadata
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.ops.mask_blocks import MaskBlocks

CONTEXT = "lapa2_context"  # the keyword of `forward` that carries the ForwardContext


class Kept(NamedTuple):
    """What a layer attended to."""

    key: Tensor
    value: Tensor
    mask: Tensor | MaskBlocks | None  # as `attend` takes it
    queries: int


@dataclass
class ForwardContext:
    metadata: AttentionMetadata
    wants_weights: bool = False
    keywords: Collection[str] = ()  # of `forward`, which hands on those that it does not use
    seen: list[tuple[int, int]] = field(default_factory=list)  # (layer, its keys)
    last_query: Tensor | None = None
    # With guidance, a pass keeps what its layers saw, and the shadows' pass borrows that.
    guidance: SpanTable | None = None
    kept: list[Kept] = field(default_factory=list)
    borrowed: list[Kept] | None = None
    shadow: AttentionMetadata | None = None  # or else one step holds each token and its shadow
    # This pass's cache, until a layer shows that rows could not share a prefix in it.
    shareable: Cache | None = None
    probes: dict[int, Tensor] | None = None  # a pass that probes leaves each layer's query here

    def __post_init__(self) -> None:
        self.guidance = self.guidance if self.guidance and self.guidance.is_guided else None

    def enter(self, module: nn.Module, query: Tensor, key: Tensor) -> int:
        """The number of the layer that attends now.

        A module that serves several layers has no number, or the same one each time. It then
        counts as the next layer with attention. Differential attention calls twice in one layer.
        """
        layer, last = getattr(module, "layer_idx", None), self.seen[-1][0] if self.seen else -1
        if query is self.last_query:
            layer = last
        elif not isinstance(layer, int) or layer <= last:
            layer = self.metadata.layers.after(last)
        self.seen.append((layer, key.shape[2]))
        self.last_query = query
        return layer

    def require_used(self, model_name: str, table: SpanTable) -> None:
        """After the pass: raise unless the bias reaches every chosen layer, and at least one."""
        layers, seen = table.layers, {layer for layer, _ in self.seen}
        if not seen:
            raise RuntimeError(
                f"{model_name} cannot be steered: none of its layers took the bias through "
                "the attention interface of transformers"
            )
        if missed := set(layers.named or ()) - seen:
            raise RuntimeError(f"layers {sorted(missed)} of {model_name} have no attention to bias")
        for schedule in table.schedules:
            if not any(schedule.acts_at(*layers.place_of(layer)) for layer in seen):
                raise RuntimeError(
                    f"{type(schedule).__name__} would bias no layer of {model_name}; "
                    f"choose some of {sorted(seen)} with `layers`"
                )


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
