"""The attention metadata: the bias of one forward pass, as every layer reads it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from lapa2_ext.attention.head_bias import HeadBias
from lapa2_ext.attention.layers import Layers
from lapa2_ext.attention.rotation import PositionShift
from lapa2_ext.attention.share_recorder import ShareRecorder
from lapa2_ext.control.schedules import Reading, Schedule
from lapa2_ext.ops.inputs import MAX_FLOOR_BIAS

T = TypeVar("T")
Launch = Callable[[Tensor, Tensor, Tensor], Tensor]  # from a layer's q, k and v to its output


@dataclass(frozen=True)
class Pages:
    """Says that the KV cache is paged. The fields are arguments of the op."""

    block_table: Tensor
    shared_prefix: int = 0
    shared_rows: int | None = None


@dataclass(frozen=True)
class ClosedLoop:
    """A schedule's closed loop. Each span is a row of its own: [rows * spans, 1, queries]."""

    schedule: Schedule
    length: Tensor
    size: Tensor
    boost: Tensor
    active: Tensor  # bool: the span has this schedule, and the query is biased


@dataclass(frozen=True)
class GainMetadata:
    """What `RuleGain` adds to a pass. Its last queries hold all that are steered."""

    gain: Tensor  # float32 [rows, heads or 1, last queries, n]
    shift: Tensor | None  # float32 [rows, 1, last queries]: each one's position shift
    is_shifted: Tensor  # bool [rows, n]: the spans whose keys meet that query


@dataclass(frozen=True)
class AttentionMetadata:
    """The bias of one forward pass. What changes from pass to pass is read from tensors, so that
    a compiled model is not compiled again."""

    spans: Tensor  # int32 [rows, n, 2], in slots
    kv_len: Tensor  # int32 [rows]: the slots so far, these queries included
    bias: Tensor  # float32 [rows, 1, queries, n]: before heads and closed loops add theirs
    has_feedback: Tensor  # as in the SpanTable, like `layers` and `separable`
    loops: tuple[ClosedLoop, ...]
    layers: Layers
    separable: bool
    has_bias: bool  # else `bias` is 0
    decoding: bool
    floors: Tensor | None = None  # the closed loops as the op takes them, if it can run them
    heads: HeadBias | None = None
    pages: Pages | None = None
    gains: GainMetadata | None = None
    recorder: ShareRecorder | None = None
    cache: dict[object, Any] = dataclasses.field(default_factory=dict, init=False)
    # A decode step checks its inputs and chooses its backend once for each kind of layer.
    launches: dict[object, Launch] = dataclasses.field(default_factory=dict, init=False)

    def closes_loop(self, layer: int | None) -> bool:
        place = self.layers.place_of(layer)
        return self.layers.include(layer) and any(x.schedule.acts_at(*place) for x in self.loops)

    def biases(self, layer: int | None) -> bool:
        is_steered = (self.has_bias or self.gains is not None) and self.layers.include(layer)
        return is_steered or self.recorder is not None or self.closes_loop(layer)

    def bias_of(self, layer: int | None, v: Tensor) -> Tensor:
        """[rows, heads or 1, queries, n], before any closed loop. `v` is the layer's values."""
        if not self.layers.include(layer):
            return torch.zeros_like(self.bias)
        if self.heads is None:
            return self.bias
        block_table = self.pages.block_table if self.pages else None
        return self.bias + self.heads.of(layer or 0, v, self.kv_len, block_table)

    def gain_of(self, layer: int | None) -> Tensor | None:
        """[rows, heads or 1, last queries, n]"""
        return self.gains.gain if self.gains is not None and self.layers.include(layer) else None

    def span_q_of(self, layer: int | None, q: Tensor) -> Tensor | None:
        """The op's `span_q` for the last queries."""
        if self.gains is None or (shift := self.shift_of(layer)) is None:
            return None
        return shift(q[:, :, -self.gains.gain.shape[2] :])

    def shift_of(self, layer: int | None) -> PositionShift | None:
        distance = None if self.gains is None else self.gains.shift
        return self.layers.steering_of(layer).shift(distance, self.once("shifts", dict))

    def kind_of(self, layer: int | None) -> tuple[object, ...]:
        """Layers of one kind are steered alike."""
        own = self.layers.include(layer), self.layers.steering_of(layer)
        return *own, self.loops and self.closes_loop(layer), layer if self.heads else None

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
        total = total.clamp(-MAX_FLOOR_BIAS, MAX_FLOOR_BIAS).expand_as(share)
        return torch.unflatten(total, 0, (-1, spans)).permute(0, 2, 3, 1)

    def for_cache(self, k: Tensor) -> "AttentionMetadata":
        """The same among one layer's keys, on that layer's device.

        A KV cache with fewer keys than slots is a sliding one, and has dropped the oldest. One with
        more is preallocated, and has an unused tail.
        """
        keys, device = self.keys_in(k), k.device

        def move(x: Tensor) -> Tensor:
            return x.to(device)

        def place() -> AttentionMetadata:
            dropped = (self.kv_len - keys).clamp(min=0)
            spans, kv_len = self.spans - dropped[:, None, None], self.kv_len - dropped
            placed = dataclasses.replace(
                self,
                spans=spans,
                kv_len=kv_len,
                loops=tuple(with_tensors(x, move) for x in self.loops),
                heads=self.heads and with_tensors(self.heads, move),
                pages=self.pages and with_tensors(self.pages, move),
                gains=self.gains and with_tensors(self.gains, move),
            )
            return with_tensors(placed, move)

        return self.once((keys, device), place)

    def keys_in(self, k: Tensor) -> int:
        return k.shape[2] * (self.pages.block_table.shape[1] if self.pages else 1)

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """What every layer of this pass would otherwise compute again."""
        if torch.compiler.is_compiling():
            return compute()
        if key not in self.cache:
            self.cache[key] = compute()
        value: T = self.cache[key]
        return value


def fields_of(holder: Any) -> dict[str, Any]:
    """As `vars`, which torch 2.11 cannot trace on a dataclass that was made in the graph."""
    return {field.name: getattr(holder, field.name) for field in dataclasses.fields(holder)}


def with_tensors(holder: T, change: Callable[[Tensor], Tensor]) -> T:
    """A copy of a dataclass, with each of its tensors changed."""
    changed = {name: change(x) for name, x in fields_of(holder).items() if isinstance(x, Tensor)}
    return dataclasses.replace(holder, **changed)  # type: ignore[type-var]
