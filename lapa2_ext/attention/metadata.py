"""The attention metadata: the bias of one forward pass, as every layer reads it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lapa2_ext.attention.head_bias import HeadBias
from lapa2_ext.control.schedules import Reading, Schedule

T = TypeVar("T")

MAX_BIAS = 60  # of a closed loop, since a share of 0 asks for an infinite one


class Layers(NamedTuple):
    total: int
    named: tuple[int, ...] | None = None  # the caller's choice of layers to bias

    def include(self, layer: int | None) -> bool:
        return self.named is None or layer in self.named

    def place_of(self, layer: int | None) -> tuple[float, bool]:
        """A `Reading`'s depth and `required`."""
        return (layer or 0) / self.total, self.named is not None or self.total == 1 or layer is None


@dataclass(frozen=True)
class ClosedLoop:
    """A schedule's closed loop. Each span is a row of its own: [rows * spans, 1, queries]."""

    schedule: Schedule
    length: Tensor
    size: Tensor
    boost: Tensor
    active: Tensor  # bool: the span has this schedule, and the query is biased


@dataclass(frozen=True)
class AttentionMetadata:
    """The bias of one forward pass. What changes from pass to pass is read from tensors, so that
    a compiled model is not compiled again."""

    spans: Tensor  # int32 [rows, n, 2], in slots
    kv_len: Tensor  # int32 [rows]: the slots so far, these queries included
    bias: Tensor  # float32 [rows, 1, queries, n]: before heads and closed loops add theirs
    looped: Tensor  # as in the SpanTable, like `layers` and `separable`
    loops: tuple[ClosedLoop, ...]
    layers: Layers
    separable: bool
    has_bias: bool  # else `bias` is 0
    decoding: bool
    heads: HeadBias | None = None
    cache: dict[object, Any] = dataclasses.field(default_factory=dict, init=False)

    def closes_loop(self, layer: int | None) -> bool:
        place = self.layers.place_of(layer)
        return self.layers.include(layer) and any(x.schedule._acts_at(*place) for x in self.loops)

    def biases(self, layer: int | None) -> bool:
        return (self.has_bias and self.layers.include(layer)) or self.closes_loop(layer)

    def bias_of(self, layer: int | None, v: Tensor) -> Tensor:
        """[rows, heads or 1, queries, n], before any closed loop. `v` is the layer's values."""
        if not self.layers.include(layer):
            return torch.zeros_like(self.bias)
        if self.heads is None:
            return self.bias
        return self.bias + self.heads.of(layer or 0, v, self.kv_len)

    def feedback(self, share: Tensor, layer: int | None) -> Tensor | None:
        """The further bias of the looped spans from their shares, [rows, heads, queries, spans]."""
        spans = share.shape[3]
        total: Tensor | None = None
        share = share.permute(0, 3, 1, 2).flatten(0, 1)
        for x in self.loops:
            reading = Reading(share, x.length, x.size, *self.layers.place_of(layer), x.boost, spans)
            if (bias := x.schedule.feedback(reading)) is not None:
                total = (bias * x.boost).where(x.active, 0 if total is None else total)
        if total is None:
            return None
        total = total.clamp(-MAX_BIAS, MAX_BIAS).expand_as(share)
        return torch.unflatten(total, 0, (-1, spans)).permute(0, 2, 3, 1)

    def for_cache(self, keys: int, device: torch.device) -> "AttentionMetadata":
        """The same among one layer's keys, on that layer's device.

        A KV cache with fewer keys than slots is a sliding one, and has dropped the oldest. One with
        more is preallocated, and has an unused tail.
        """

        def place() -> AttentionMetadata:
            dropped = (self.kv_len - keys).clamp(min=0)
            spans, kv_len = self.spans - dropped[:, None, None], self.kv_len - dropped
            loops = tuple(with_tensors(x, lambda x: x.to(device)) for x in self.loops)
            heads = self.heads and with_tensors(self.heads, lambda x: x.to(device))
            placed = dataclasses.replace(self, spans=spans, kv_len=kv_len, loops=loops, heads=heads)
            return with_tensors(placed, lambda x: x.to(device))

        return self.once((keys, device), place)

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """What every layer of this pass would otherwise compute again."""
        if torch.compiler.is_compiling():
            return compute()
        if key not in self.cache:
            self.cache[key] = compute()
        value: T = self.cache[key]
        return value


def with_tensors(holder: T, change: Callable[[Tensor], Tensor]) -> T:
    """A copy of a dataclass, with each of its tensors changed."""
    changed = {name: change(x) for name, x in vars(holder).items() if isinstance(x, Tensor)}
    return dataclasses.replace(holder, **changed)  # type: ignore[type-var]
