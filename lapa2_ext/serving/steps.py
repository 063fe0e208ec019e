"""One step of a continuous batch, as each layer runs it."""

import functools
from dataclasses import dataclass, field

from torch import Tensor

from lapa2_ext.attention.layers import LayerSteering
from lapa2_ext.attention.rotation import PositionShift, Rotation
from lapa2_ext.ops.inputs import Inputs, LayerTensors
from lapa2_ext.ops.prepared import Prepared, prepare


@dataclass(frozen=True)
class Layer:
    """The fields from `scale` on are arguments of the op."""

    heads: int
    steering: LayerSteering
    scale: float | None = None
    softcap: float | None = None
    window: int | None = None
    sinks: Tensor | None = None  # the model's own parameter, which an update of the weights changes
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    @functools.cached_property
    def kind(self) -> tuple[object, ...]:
        """Layers of one kind can share a prepared call."""
        flags = self.steering.rotation is None, self.steering.has_floors, self.sinks is None
        return self.heads, *flags, self.scale, self.softcap, self.window


@dataclass(frozen=True)
class OpCall:
    """Consecutive requests that one call of the op serves."""

    first_token: int
    slabs: int  # its requests if they decode; 1 if their queries are packed
    queries: int  # of a slab
    arguments: dict[str, Tensor]  # of the op
    prepared: dict[object, Prepared] = field(default_factory=dict)

    def launch(
        self, q: Tensor, span_q: Tensor | None, k: Tensor, v: Tensor, out: Tensor, layer: Layer
    ) -> None:
        span_q = None if span_q is None else self._part_of(span_q)
        own = layer.steering.arguments(self.arguments, span_q)
        own |= {"q": self._part_of(q), "k": k, "v": v}
        own |= {"k_scale": layer.k_scale, "v_scale": layer.v_scale}
        own["sinks"] = None if layer.sinks is None else layer.sinks.float()
        key = layer.kind, q.stride(), k.stride()
        if key not in self.prepared:
            inputs = Inputs(**own, scale=layer.scale, softcap=layer.softcap, window=layer.window)
            self.prepared[key] = prepare(inputs)
        self.prepared[key](
            LayerTensors._make(map(own.get, LayerTensors._fields)), self._part_of(out)
        )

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
    shift: Tensor | None  # float32 [tokens, 1]: each one's position shift
    shifts: dict[Rotation, PositionShift] = field(default_factory=dict)

    def run_layer(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, layer: Layer) -> None:
        """`q` and `out` are [tokens, heads, size], and may end in padding."""
        unpadded = q if self.shift is None or len(q) == len(self.shift) else q[: len(self.shift)]
        span_q = layer.steering.shifted(unpadded, self.shift, self.shifts)
        for call in self.calls:
            call.launch(q, span_q, k, v, out, layer)
