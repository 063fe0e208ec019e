"""What each layer takes of a pass's steering, for transformers and for vLLM."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lapa2_ext.attention.rotation import PositionShift, Rotation
from lapa2_ext.control.rule_gain import is_shifted
from lapa2_ext.control.schedules import carries_tone


class LayerSteering(NamedTuple):
    rotation: Rotation | None  # if it takes the position shift
    has_floors: bool
    gate_weights: Tensor | None = None  # of its calibrated heads

    def shift(
        self, distance: Tensor | None, known: dict[Any, PositionShift]
    ) -> PositionShift | None:
        """What turns its queries into the op's `span_q`. A pass's layers share what is `known`."""
        if self.rotation is None or distance is None:
            return None
        if self.rotation not in known:
            known[self.rotation] = self.rotation.back(distance)
        return known[self.rotation]

    def arguments(self, of_pass: Mapping[str, Tensor], span_q: Tensor | None) -> dict[str, Any]:
        """The op's arguments in this layer, from those that the formula gave for the pass."""
        own: dict[str, Any] = {**of_pass, "span_q": span_q}
        own["span_q_mask"] = None if span_q is None else of_pass["span_q_mask"]
        own["floors"] = of_pass.get("floors") if self.has_floors else None
        own["gate_weights"] = self.gate_weights if "gate_gains" in of_pass else None
        return own


class Layers(NamedTuple):
    total: int
    named: tuple[int, ...] | None = None  # the caller's choice of layers to bias
    attending: tuple[int, ...] = ()  # in a hybrid model, the layers with attention
    stand_in: int | None = None  # if none of those lies at the default's depths, the nearest
    rotations: Mapping[int, Rotation] | None = None  # needed once a span has a position shift

    def steering_of(self, layer: int | None, gate_weights: Tensor | None = None) -> LayerSteering:
        takes_shift = self.include(layer) and is_shifted(layer or 0, self.total)
        rotation = (self.rotations or {}).get(layer or 0) if takes_shift else None
        return LayerSteering(rotation, carries_tone(*self.place_of(layer)), gate_weights)

    def after(self, layer: int) -> int:
        return next((x for x in self.attending if x > layer), layer + 1)

    def include(self, layer: int | None) -> bool:
        return self.named is None or layer in self.named

    def place_of(self, layer: int | None) -> tuple[float, bool]:
        """A `Reading`'s depth and `required`."""
        required = self.named is not None or self.total == 1 or layer in (None, self.stand_in)
        return (layer or 0) / self.total, required
