"""A soft prefix: keys and values for every layer, which stand where a text prefix's would."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Origin:
    """The model that a prefix, a block or heads were trained on."""

    name: str
    weights: dict[str, list[float]] = field(repr=False)  # a sample; empty if none was recorded


@dataclass(frozen=True, eq=False)
class SoftPrefix:
    label: str
    origin: Origin
    contrastive: bool  # the loss that it was trained with
    keys: tuple[Tensor, ...] = field(repr=False)  # for each layer, [kv_heads, slots, size]
    values: tuple[Tensor, ...] = field(repr=False)
    # Ours follow the start token, which draws idle attention and must not be boosted with them.
    # PEFT's come before it.
    after_start: bool = field(default=True, repr=False)

    @property
    def slots(self) -> int:
        return self.keys[0].shape[1]


Prefix = str | SoftPrefix
