"""Sliding windows, and the warning that a span has slid out of every steered layer's."""

import warnings

from lapa2_ext.attention.table import SpanTable
from lapa2_ext.hf.models import Model, attention_layers, text_config

_WINDOW_NAMES = ("sliding_window", "sliding_window_size", "attention_chunk_size")


def layer_windows(model: Model) -> dict[int, int | None]:
    """The most keys that a query sees in each attention layer, or None where it sees all."""
    config = text_config(model)
    window = next(filter(None, (getattr(config, name, None) for name in _WINDOW_NAMES)), None)

    def slides(kind: str) -> bool:
        """A kind that says neither "full" nor "sliding" leaves that to the config's window."""
        return kind in ("", "attention") or "sliding" in kind or "chunked" in kind

    return {i: window if slides(kind) else None for i, kind in attention_layers(model).items()}


class Fading:
    def __init__(self, model: Model, table: SpanTable) -> None:
        steered = [
            window
            for layer, window in layer_windows(model).items()
            if table.layers.include(layer)
            and any(x.acts_at(*table.layers.place_of(layer)) for x in table.schedules)
        ]
        self._slot: int | None = None
        if steered and None not in steered:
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
