"""Sliding windows, and the warning that a span has slid out of every steered layer's."""

import warnings

from torch import Tensor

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


class WindowWarning:
    def __init__(self, model: Model) -> None:
        self._windows = layer_windows(model)
        self._is_due = any(self._windows.values())

    def check(self, table: SpanTable, kv_len: Tensor) -> None:
        """It warns once. `kv_len` counts each row's slots so far."""
        if not self._is_due:
            return
        steered = [
            window
            for layer, window in self._windows.items()
            if table.layers.include(layer)
            and any(x.acts_at(*table.layers.place_of(layer)) for x in table.schedules)
        ]
        if not steered or None in steered:
            return
        stops = table.slots[..., 1]
        ends = stops + max(filter(None, steered))
        if len(passed := ends[(stops > 0) & (kv_len[:, None] >= ends)]):
            self._is_due = False
            warnings.warn(
                f"from token {int(passed.min())} on, a span lies outside the sliding window of "
                "every steered layer, so its bias has no effect",
                stacklevel=2,
            )
