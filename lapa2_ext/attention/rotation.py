"""Turning a query back by some positions, under the rotary encoding of its own layer.

Families pair a head's columns differently, rotate only some of them, scale the frequencies, or skip
layers. So no config is read. A *probe* shows each layer's query for one token at two positions, and
the layer's rotation is the one, among those that the model's own frequencies allow, that turns the
first into the second.
"""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

Layer = TypeVar("Layer")

PROBE_POSITIONS = (0, 13)  # so near that no model has changed its frequencies or its scale
_SINES_FIRST = "embed_positions"  # the table of GPT-J and CodeGen
_TOLERANCE = 0.05  # of the relative error. bfloat16 leaves 0.01, and a wrong pairing about 1


class Frequencies(NamedTuple):
    """A buffer of the model. It is read at each pass, since some change with the text's length."""

    module: Any
    name: str

    def angles(self, distance: Tensor) -> Tensor:
        """[..., pairs]"""
        table: Tensor = getattr(self.module, self.name)
        distance = distance.to(table.device)
        if table.dim() == 1:
            return distance[..., None].float() * table.float()
        if getattr(self.module, "use_long_rope", False):  # vLLM's LongRoPE: two tables, end to end
            table = table[self.module.original_max_position_embeddings :]
        first, second = table[distance.long().clamp(0, len(table) - 1)].float().chunk(2, dim=-1)
        sin, cos = (first, second) if self.name == _SINES_FIRST else (second, first)
        return torch.atan2(sin, cos)


def frequencies_in(model: nn.Module) -> list[Frequencies]:
    """Most families keep the frequencies themselves, and vLLM a table of cosines and sines."""
    return [
        Frequencies(module, name)
        for module in model.modules()
        for name, table in module.named_buffers(recurse=False)
        if (name.endswith("inv_freq") and "original" not in name and table.dim() == 1)
        or (name.endswith(("cos_sin_cache", _SINES_FIRST)) and table.dim() == 2)
    ]


class PositionShift(NamedTuple):
    """A RoPE rotation by given distances. `cos` and `sin` broadcast to the queries."""

    cos: Tensor
    sin: Tensor
    partner: Tensor

    def __call__(self, q: Tensor) -> Tensor:
        """In place, since a float32 copy of a prefill's queries would be large."""
        return q.gather(-1, self.partner.expand_as(q)).mul_(self.sin).addcmul_(q, self.cos)


@dataclass(frozen=True, eq=False)
class Rotation:
    """Each tensor has one entry for each column of a head."""

    frequencies: Frequencies
    pair: Tensor  # which frequency it turns at
    partner: Tensor  # the column that it turns with
    sign: Tensor  # of the partner's part; 0 for a column that stays

    def back(self, distance: Tensor) -> PositionShift:
        angles = self.frequencies.angles(distance).to(distance.device)
        pair, partner, sign = (x.to(angles.device) for x in (self.pair, self.partner, self.sign))
        angles = angles[..., pair] * -sign
        return PositionShift(angles.cos(), angles.sin(), partner)


def rotations_from(model: nn.Module, probes: Mapping[Layer, Tensor]) -> dict[Layer, Rotation]:
    """By layer, for those that have one. Each probe is [2 positions, heads, head size].

    Layers with equal rotations get the same object, so a pass works out its angles once.
    """
    sources, found, strange = frequencies_in(model), {}, []
    candidates: dict[tuple[int, torch.device], list[Rotation]] = {}
    for layer, probe in probes.items() if sources else ():
        first, second = nn.functional.normalize(probe.float(), dim=2)
        if (form := (first.shape[1], first.device)) not in candidates:
            candidates[form] = [y for x in _distinct(sources) for y in _layouts(x, *form)]
        distance = first.new_tensor(PROBE_POSITIONS[1])
        options = [None, *candidates[form]]
        turned = (second if x is None else x.back(distance)(second) for x in options)
        errors = [float((x - first).norm()) / len(first) ** 0.5 for x in turned]
        if not min(errors) < _TOLERANCE:
            strange.append(layer)
        elif best := options[errors.index(min(errors))]:
            found[layer] = best
    if strange:
        warnings.warn(
            f"the rotary encoding in layers {strange} of {type(model).__name__} is no plain "
            "rotation, so there a rule gets its gain but no position shift",
            stacklevel=1,
        )
    return found


def _distinct(sources: list[Frequencies]) -> list[Frequencies]:
    """Some models keep the same frequencies in every layer."""
    return [*{(*x.angles(torch.tensor(1)).tolist(),): x for x in reversed(sources)}.values()]


def _layouts(source: Frequencies, size: int, device: torch.device) -> Iterator[Rotation]:
    """The rotated columns come first or last, and pair up as halves or as neighbours."""
    pairs = torch.arange(count := len(source.angles(torch.tensor(0))), device="cpu")
    offsets = {0, size - 2 * count} if 2 * count <= size else ()
    pairings = (pairs, pairs + count), (2 * pairs, 2 * pairs + 1)
    for offset, (one, other), direction in itertools.product(offsets, pairings, (1, -1)):
        one, other, partner = one + offset, other + offset, torch.arange(size, device="cpu")
        pair, sign = torch.zeros_like(partner), torch.zeros_like(partner)
        pair[one], partner[one], sign[one] = pairs, other, -direction
        pair[other], partner[other], sign[other] = pairs, one, direction
        yield Rotation(source, pair.to(device), partner.to(device), sign.to(device))
