"""The model, and its folder. docs/transformer-xl.md has the format.

Each layer attends over [memory; segment]. There are no absolute positions; at a distance d,

    logit = ((q + u) . k + (q + v) . W_R R[min(d, clamp)]) / sqrt(head size)
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lapa2_ext.records.tensors import Format, fill, interpreting

WEIGHTS = "model.safetensors"
START = b"\n"  # what a text's first byte is predicted from

_FORMAT = Format("lapa2 Transformer-XL", version=1)

Memory = list[Tensor]  # each layer's earlier inputs, [rows, bytes, width]


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    segment: int  # bytes in one pass
    clamp: int  # the greatest distance that is told apart

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"the model's {name} must be at least 1, not {value!r}")
        if self.width % self.heads or self.width % 2:
            raise ValueError(f"the width must be even, and a multiple of the {self.heads} heads")

    def training_bytes(self, rows: int, mem_len: int, text: int) -> int:
        """At least: weights, gradients, Adam's moments, and one segment's attention."""
        scores = rows * self.heads * min(self.segment, text) * min(self.segment + mem_len, text)
        return 4 * self.layers * (4 * 13 * self.width**2 + scores)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self._heads = shape.width, shape.heads
        self.query, self.distance, self.mix = (
            nn.Linear(width, width, bias=False) for _ in range(3)
        )
        self.key_and_value = nn.Linear(width, 2 * width, bias=False)
        self.u, self.v = (
            nn.Parameter(torch.zeros(shape.heads, 1, width // shape.heads)) for _ in "uv"
        )

    def forward(self, x: Tensor, sinusoids: Tensor, distances: Tensor, offsets: Tensor) -> Tensor:
        """`x` is [memory; segment]. `distances` and `offsets` are [queries, keys]."""
        q = self._split(self.query(x[:, -len(distances) :]))
        k, v = map(self._split, self.key_and_value(x).chunk(2, dim=2))
        scale = q.shape[3] ** -0.5
        # One product for each distance, which is then looked up for each pair.
        by_distance = (q + self.v) * scale @ self._split(self.distance(sinusoids)[None]).mT
        relative = by_distance.gather(3, distances.expand(*q.shape[:2], -1, -1))
        weights = ((q + self.u) * scale @ k.mT).add_(relative).add_(offsets).softmax(dim=3)
        out: Tensor = self.mix((weights @ v).transpose(1, 2).flatten(2))
        return out

    def _split(self, x: Tensor) -> Tensor:
        heads: Tensor = x.unflatten(2, (self._heads, -1))
        return heads.transpose(1, 2)


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.width
        self.norm, self.attention = nn.LayerNorm(width), Attention(shape)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )


class TransformerXL(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, self.embedding = shape, nn.Embedding(256, shape.width)
        self._layers = [Layer(shape) for _ in range(shape.layers)]
        self.layers = nn.ModuleList(self._layers)
        self.head = nn.Sequential(nn.LayerNorm(shape.width), nn.Linear(shape.width, 256))
        nn.init.normal_(self.embedding.weight, std=0.3)

    def forward(
        self, ids: Tensor, memory: Memory | None, pinned: int = 0, bias: float = 0
    ) -> tuple[Tensor, Memory]:
        """The logits, and the memory with the segment added. Its first `pinned` get `bias`."""
        x, device = self.embedding(ids), ids.device
        memory = memory or [x[:, :0].detach()] * self.shape.layers
        keys = torch.arange(memory[0].shape[1] + ids.shape[1], device=device)
        distances = keys[-ids.shape[1] :, None] - keys
        offsets = (bias * (keys < pinned)).to(x.dtype).where(distances >= 0, -torch.inf)
        distances = distances.clamp(0, self.shape.clamp)
        steps = torch.arange(0, self.shape.width, 2, device=device) / self.shape.width
        angles = keys[: self.shape.clamp + 1, None] * 1e4**-steps
        sinusoids = torch.cat([angles.sin(), angles.cos()], dim=1).to(x.dtype)
        longer = []
        for layer, past in zip(self._layers, memory, strict=True):
            both = torch.cat([past, x], dim=1)
            longer.append(both.detach())
            x = x + layer.attention(layer.norm(both), sinusoids, distances, offsets)
            x = x + layer.feed_forward(x)
        return self.head(x), longer

    def save(self, folder: Path, **training: Any) -> None:
        folder.mkdir(exist_ok=True)
        _FORMAT.write(
            folder / WEIGHTS, self.state_dict(), shape=vars(self.shape), training=training
        )

    @classmethod
    def load(cls, folder: Path) -> "TransformerXL":
        if not (path := folder / WEIGHTS).is_file():
            raise ValueError(f"{folder} is not a folder of `lapa2 train xl`: it has no {WEIGHTS}")
        tensors, notes = _FORMAT.read(path)
        with interpreting(path):
            with torch.device("meta"):
                model = cls(Shape(**notes["shape"]))
            fill(model, tensors)
        return model.requires_grad_(False)


def trimmed(memory: Memory, length: int, pinned: int = 0) -> Memory:
    """The first `pinned` bytes, and the last `length` of the others."""
    first = max(memory[0].shape[1] - length, pinned)
    return [torch.cat([x[:, :pinned], x[:, first:]], dim=1) for x in memory]
