"""Models whose logits would change with the padding on a prompt's left."""

import contextlib
import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from lapa2_ext.hf import models, patches
from lapa2_ext.hf.models import Model


def is_harmless(model: Model) -> bool:
    """Within `masked`. Padding shifts positions that a model counts itself, and the blocks and ties
    of a sparse choice of keys. It also enters a recurrent state, unless it is masked there."""
    base, kinds = models.base_of(model), models.attention_layers(model).values()
    lacks_attention = len(kinds) < models.chosen_layers(model, None).total
    is_recurrent = lacks_attention or getattr(base, "_is_stateful", False)
    return (
        "position_ids" in inspect.signature(base.forward).parameters
        and "indexed_attention" not in kinds
        and (
            not is_recurrent
            or models.imports(model, "create_recurrent_attention_mask")
            or bool(_leaking_blocks(model))
        )
    )


def masked(model: Model) -> AbstractContextManager[None]:
    """RecurrentGemma restarts its state at position 0, but its convolution reads the padding."""

    @contextlib.contextmanager
    def hooks() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for block in _leaking_blocks(model):
                stack.enter_context(_zeroing_padding(block))
            yield

    return patches.shared(models.base_of(model), "padding", hooks)


def _leaking_blocks(model: Model) -> list[nn.Module]:
    return [x for x in model.modules() if type(x).__name__ == "RecurrentGemmaRecurrentBlock"]


@contextlib.contextmanager
def _zeroing_padding(block: Any) -> Iterator[None]:
    positions: list[Tensor] = []

    def remember(_: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        positions[:] = [named["position_ids"] if "position_ids" in named else args[1]]

    def zero(_: nn.Module, args: object, out: Tensor) -> Tensor:
        starts = (positions[0] == 0).cumsum(dim=1)  # padding lies before the last position 0
        return out * (starts == starts[:, -1:])[..., None]

    with (
        block.register_forward_pre_hook(remember, with_kwargs=True),
        block.linear_x.register_forward_hook(zero),
    ):
        yield
