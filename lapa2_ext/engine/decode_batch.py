"""The rows of a decode step as tensors, which stay in place from step to step."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lapa2_ext.attention.layers import Layers
from lapa2_ext.attention.metadata import Pages, fields_of
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.control.heads import Heads
from lapa2_ext.engine.block_manager import Row
from lapa2_ext.engine.kv_cache import BLOCK_SIZE
from lapa2_ext.hf import models
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.tables import span_table
from lapa2_ext.hf.windows import layer_windows

_LEAST_SHARED = 64  # for a shorter prefix, the kernels save less than its further launches cost
_WIDTH_STEP = 16  # blocks. A graph serves one width of the block table


@dataclass(frozen=True)
class DecodeBatch:
    inputs: Tensor  # int64 [3, rows, 1]: each one's last token, its position, and 0 for padding
    pages: Pages
    table: SpanTable

    @classmethod
    @torch.inference_mode(False)
    def of(cls, model: Model, layers: Layers, rows: list[Row], padded_to: int = 0) -> "DecodeBatch":
        """A padded batch is for a graph, and takes one of a few forms."""
        rows, device = rows + rows[-1:] * (padded_to - len(rows)), models.device_of(model)
        table = block_table(rows, device, _WIDTH_STEP if padded_to else 1)
        # The kernels read a shared prefix once, but under one mask for all its rows.
        slides = any(x and x < table.shape[1] * BLOCK_SIZE for x in layer_windows(model).values())
        is_ragged = len({len(row.tokens) for row in rows}) > 1
        pages = Pages(table) if slides and is_ragged else Pages(table, *_shared_prefix(rows))
        no_padding = table.new_ones(len(rows), 1, dtype=torch.bool)
        spans = span_table(model, [row.request for row in rows], no_padding, layers)
        spans = dataclasses.replace(spans, first_gain=spans.first_gain and 0)
        return cls(table.new_zeros(3, len(rows), 1, dtype=torch.long), pages, spans)

    def feed(self, rows: list[Row]) -> None:
        inputs = [(row.tokens[-1], len(row.tokens) - 1, 1) for row in rows]
        inputs += [(*inputs[-1][:2], 0)] * (self.inputs.shape[1] - len(rows))
        self.inputs.copy_(torch.tensor(inputs, device="cpu").T[..., None])

    def take_over(self, other: "DecodeBatch") -> bool:
        """Copies the other's tensors into its own, if the two differ in nothing else."""
        pairs = [*itertools.zip_longest(_leaves(self), _leaves(other))]
        if any(getattr(x, "shape", x) != getattr(y, "shape", y) for x, y in pairs):
            return False
        for ours, theirs in pairs:
            if isinstance(ours, Tensor):
                ours.copy_(theirs)
        return True


def block_table(rows: list[Row], device: torch.device, width_step: int = 1) -> Tensor:
    """int32 [rows, blocks]"""
    width = max(len(row.blocks) for row in rows)
    width += -width % width_step
    padded = [row.blocks + [0] * (width - len(row.blocks)) for row in rows]
    return torch.tensor(padded, dtype=torch.int32, device=device)


def _shared_prefix(rows: list[Row]) -> tuple[int, int | None]:
    """The op's `shared_prefix` and `shared_rows` that spare it the most."""
    common = [
        BLOCK_SIZE * len([*itertools.takewhile(bool, map(int.__eq__, one.blocks, other.blocks))])
        for one, other in itertools.pairwise(rows)
    ]
    options = [
        (min(length for i, length in enumerate(common, start=1) if i % size), size)
        for size in range(2, len(rows) + 1)
        if len(rows) % size == 0
    ]
    worthwhile = (option for option in options if option[0] >= _LEAST_SHARED)
    return max(worthwhile, key=lambda x: x[0] * (1 - 1 / x[1]), default=(0, None))


def _leaves(holder: Any) -> Iterator[Any]:
    for x in fields_of(holder).values():
        yield from _leaves(x) if isinstance(x, Pages | SpanTable | Heads) else [x]
