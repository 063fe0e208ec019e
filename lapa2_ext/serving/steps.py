"""One step of a continuous batch, as each layer runs it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from lapa2_ext.attention.rotation import Rewind, Rotation
from lapa2_ext.control.rule_gain import Band
from lapa2_ext.ops.inputs import Inputs
from lapa2_ext.ops.prepared import Prepared, prepare


class Layer(NamedTuple):
    """The fields from `gate_weights` on are arguments of the op."""

    band: Band
    rotation: Rotation | None  # if it sees a rule from nearer
    has_floors: bool
    gate_weights: Tensor | None = None
    scale: float | None = None
    softcap: float | None = None
    window: int | None = None
    sinks: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    @property
    def kind(self) -> tuple[object, ...]:
        """Layers of one kind can share a prepared call."""
        flags = self.rotation is None, self.has_floors, self.sinks is None
        return *flags, self.scale, self.softcap, self.window


@dataclass(frozen=True)
class OpCall:
    """Consecutive requests that one call of the op serves."""

    first_token: int
    slabs: int  # its requests if they decode; 1 if their queries are packed
    queries: int  # of a slab
    by_band: list[dict[str, Tensor]]  # the op's arguments
    prepared: dict[object, Prepared] = field(default_factory=dict)

    def attend(
        self, q: Tensor, near_q: Tensor | None, k: Tensor, v: Tensor, out: Tensor, layer: Layer
    ) -> None:
        own: dict[str, Any] = self.by_band[layer.band].copy()
        if not layer.has_floors:
            own.pop("floors", None)
        if near_q is None:
            own.pop("span_q_mask", None)
        else:
            own["span_q"] = self._part_of(near_q)
        if "gate_gains" in own:
            own["gate_weights"] = layer.gate_weights
        x = Inputs(
            *(self._part_of(q), k, v),
            **own,
            scale=layer.scale,
            softcap=layer.softcap,
            window=layer.window,
            sinks=layer.sinks,
            k_scale=layer.k_scale,
            v_scale=layer.v_scale,
        )
        key = layer.kind, q.shape, q.stride(), k.shape, k.stride(), k.dtype
        if (launch := self.prepared.get(key)) is None:
            launch = self.prepared[key] = prepare(x)
        launch(x, self._part_of(out))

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
    distance: Tensor | None  # float32 [tokens, 1]: by how much nearer each sees its rule
    rewinds: dict[Rotation, Rewind] = field(default_factory=dict)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, layer: Layer) -> None:
        """`q` and `out` are [tokens, heads, size], and may end in padding."""
        near_q, rotation = None, layer.rotation
        if rotation is not None and self.distance is not None:
            if rotation not in self.rewinds:
                self.rewinds[rotation] = rotation.back(self.distance)
            near_q = self.rewinds[rotation](q[: self.distance.shape[0]])
        for call in self.calls:
            call.attend(q, near_q, k, v, out, layer)
