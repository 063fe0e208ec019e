"""A record of the layers that have attended in one forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from lapa2_ext.attention.layers import Layers
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.ops.mask_blocks import MaskBlocks


class LayerInputs(NamedTuple):
    queries: int
    key: Tensor
    value: Tensor
    mask: Tensor | MaskBlocks | None  # as `layer_attention` takes it


@dataclass
class Trace:
    keeps_inputs: bool = False
    queries: dict[int, Tensor] | None = None  # by layer, if they are wanted
    is_from_cache: Callable[[Tensor], bool] | None = None
    keys: list[tuple[int, int]] = field(default_factory=list)  # each layer's number and its keys
    inputs: list[LayerInputs] = field(default_factory=list)
    # Whether each layer attended causally, to keys and values just as the cache had returned them.
    is_pageable: bool = True
    _last_query: Tensor | None = None

    def enter(self, module: nn.Module, layers: Layers, query: Tensor, key: Tensor) -> int:
        """The number of the layer that attends now.

        A module that serves several layers has no number, or the same one each time. It then
        counts as the next layer with attention. Differential attention calls twice in one layer.
        """
        layer, last = getattr(module, "layer_idx", None), self.keys[-1][0] if self.keys else -1
        if query is self._last_query:
            layer = last
        elif not isinstance(layer, int) or layer <= last:
            layer = layers.after(last)
        self.keys.append((layer, key.shape[2]))
        self._last_query = query
        if self.queries is not None:
            self.queries[layer] = query
        return layer

    def record(self, inputs: LayerInputs, is_causal: bool) -> None:
        if self.is_from_cache is not None:
            self.is_pageable &= is_causal and all(
                map(self.is_from_cache, (inputs.key, inputs.value))
            )
        if self.keeps_inputs:
            self.inputs.append(inputs)

    def require_used(self, model_name: str, table: SpanTable) -> None:
        """After the pass: raise unless the bias reaches every chosen layer, and at least one."""
        layers, seen = table.layers, {layer for layer, _ in self.keys}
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
