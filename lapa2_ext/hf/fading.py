"""The warning that a span has slid out of every steered layer's window."""

import warnings
from typing import Any

from lapa2_ext.control.boosts import Boosts
from lapa2_ext.hf import models


class Fading:
    def __init__(self, model: Any, boosts: Boosts, layers: tuple[int, ...] | None) -> None:
        windows = models.layer_windows(model)
        steered = windows if layers is None else [windows[layer] for layer in layers]
        self._slot: int | None = None
        if not boosts.idle and None not in steered:
            stops = boosts.spans[..., 1]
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
