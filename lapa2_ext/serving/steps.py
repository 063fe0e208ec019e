"""One step of a continuous batch, as each layer runs it."""

import functools
from dataclasses import dataclass, field

from torch import Tensor

from lapa2_ext.attention.layers import LayerSteering
from lapa2_ext.attention.rotation import PositionShift, Rotation
from lapa2_ext.ops.inputs import Inputs, LayerTensors
from lapa2_ext.ops.prepared import Prepared, prepare
from lapa2_ext.serving.biases import MAX_FLOORS, MAX_SPANS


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
    shifted: Tensor | None = None  # if only a few tokens can have one, their numbers
    shifts: dict[Rotation, PositionShift] = field(default_factory=dict)

    def run_layer(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, layer: Layer) -> None:
        """`q` and `out` are [tokens, heads, size], and may end in padding."""
        span_q = None
        if self.shift is not None and (shift := layer.steering.shift(self.shift, self.shifts)):
            if self.shifted is not None:
                span_q = q.index_copy(0, self.shifted, shift(q.index_select(0, self.shifted)))
            else:
                span_q = shift(q if len(q) == len(self.shift) else q[: len(self.shift)])
        for call in self.calls:
            call.launch(q, span_q, k, v, out, layer)


def most_scratch(q: Tensor) -> int:
    """The bytes that a layer may allocate for so many queries: two copies for the position shift,
    and the records of a prefill with floors."""
    tokens, heads, size = q.shape
    return 2 * q.nbytes + tokens * heads * (1 + MAX_FLOORS) * (2 + MAX_SPANS + size) * 4
