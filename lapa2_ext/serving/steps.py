"""One step of a continuous batch, as each layer runs it."""

import functools
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lapa2_ext.attention.rotation import Rewind, Rotation
from lapa2_ext.ops.inputs import Inputs, LayerTensors
from lapa2_ext.ops.prepared import Prepared, prepare


@dataclass(frozen=True)
class Layer:
    """The fields from `gate_weights` on are arguments of the op."""

    heads: int
    rotation: Rotation | None  # if it takes the position shift
    has_floors: bool
    gate_weights: Tensor | None = None
    scale: float | None = None
    softcap: float | None = None
    window: int | None = None
    sinks: Tensor | None = None  # the model's own parameter, which an update of the weights changes
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    @functools.cached_property
    def kind(self) -> tuple[object, ...]:
        """Layers of one kind can share a prepared call."""
        flags = self.rotation is None, self.has_floors, self.sinks is None
        return self.heads, *flags, self.scale, self.softcap, self.window


@dataclass(frozen=True)
class OpCall:
    """Consecutive requests that one call of the op serves."""

    first_token: int
    slabs: int  # its requests if they decode; 1 if their queries are packed
    queries: int  # of a slab
    arguments: dict[str, Tensor]  # of the op
    prepared: dict[object, Prepared] = field(default_factory=dict)

    def attend(
        self, q: Tensor, span_q: Tensor | None, k: Tensor, v: Tensor, out: Tensor, layer: Layer
    ) -> None:
        own = LayerTensors(
            *(self._part_of(q), k, v, self.arguments["bias"], self.arguments.get("gain")),
            None if span_q is None else self._part_of(span_q),
            None if layer.sinks is None else layer.sinks.float(),
            layer.gate_weights if "gate_gains" in self.arguments else None,
            layer.k_scale,
            layer.v_scale,
        )
        key = layer.kind, q.stride(), k.stride()
        if (launch := self.prepared.get(key)) is None:
            launch = self.prepared[key] = prepare(self._inputs(own, layer))
        launch(own, self._part_of(out))

    def _inputs(self, own: LayerTensors, layer: Layer) -> Inputs:
        arguments: dict[str, Any] = self.arguments | own._asdict()
        if not layer.has_floors:
            arguments.pop("floors", None)
        if own.span_q is None:
            arguments.pop("span_q_mask", None)
        return Inputs(**arguments, scale=layer.scale, softcap=layer.softcap, window=layer.window)

    def _part_of(self, x: Tensor) -> Tensor:
        """From the step's [tokens, heads, size] to the op's [slabs, heads, queries, size]."""
        (_, heads, size), (token, head, column) = x.shape, x.stride()
        return x.as_strided(
            (self.slabs, heads, self.queries, size),
            (self.queries * token, head, token, column),
            x.storage_offset() + self.first_token * token,
        )


@dataclass(frozen=True)
class Step:
    """What all layers have in common is worked out by the first that needs it."""

    calls: list[OpCall]
    shift: Tensor | None  # float32 [tokens, 1]: by how much each one's query is turned back
    rewinds: dict[Rotation, Rewind] = field(default_factory=dict)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, layer: Layer) -> None:
        """`q` and `out` are [tokens, heads, size], and may end in padding."""
        span_q, rotation = None, layer.rotation
        if rotation is not None and self.shift is not None:
            if rotation not in self.rewinds:
                self.rewinds[rotation] = rotation.back(self.shift)
            tokens = self.shift.shape[0]
            span_q = self.rewinds[rotation](q if q.shape[0] == tokens else q[:tokens])
        for call in self.calls:
            call.attend(q, span_q, k, v, out, layer)
