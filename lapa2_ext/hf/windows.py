"""Sliding windows, and the warning that a span has slid out of every steered layer's."""

import warnings

from lapa2_ext.attention.table import SpanTable
from lapa2_ext.hf.models import Model, text_config


def layer_windows(model: Model) -> list[int | None]:
    """The most keys that a query sees in each attention layer, or None where it sees all."""
    config = text_config(model)
    window = getattr(config, "sliding_window", None) or getattr(
        config, "attention_chunk_size", None
    )
    kinds = getattr(config, "layer_types", None) or ["sliding"] * config.num_hidden_layers
    return [window if "sliding" in kind or "chunked" in kind else None for kind in kinds]


class Fading:
    def __init__(self, model: Model, table: SpanTable) -> None:
        steered = [x for layer, x in enumerate(layer_windows(model)) if table.layers.include(layer)]
        self._slot: int | None = None
        if table.schedules and None not in steered:
            stops = table.slots[..., 1]
            self._slot = int(stops[stops > 0].min()) + max(filter(None, steered))

    def warn_once(self, end: int) -> None:
        """`end` counts the slots so far."""
        if self._slot is not None and end >= self._slot:
            self._slot = None
            warnings.warn(
                f"from token {end} on, a span lies outside the sliding window of every steered "
                "layer, so its bias has no effect",
                stacklevel=2,
            )
