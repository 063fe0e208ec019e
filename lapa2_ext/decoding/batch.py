"""Requests as the tensors of one batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lapa2_ext.attention.metadata import Layers
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.hf.requests import Request
from lapa2_ext.hf.soft import Placed


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # [rows, width], padded on the left
    real: Tensor  # bool [rows, width]
    table: SpanTable
    soft: list[Placed]

    @classmethod
    def of(
        cls, requests: Sequence[Request], device: torch.device, layers: Layers, virtual: int = 0
    ) -> "Batch":
        ids, real = left_padded([request.ids for request in requests], device)
        slots = torch.nn.functional.pad(real, (virtual, 0), value=True)
        soft = [
            Placed(row, ids.shape[1] - len(request.ids) + request.soft[0], request.soft[1])
            for row, request in enumerate(requests)
            if request.soft
        ]
        return cls(ids, real, SpanTable.of([x.spans for x in requests], slots, layers), soft)


def left_padded(rows: Sequence[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids, and which of them are real."""
    width = max(map(len, rows))
    pads = torch.tensor([width - len(row) for row in rows], device=device)
    # Padding repeats the row's first token, so a repetition penalty sees no foreign one.
    ids = torch.tensor([row[:1] * (width - len(row)) + row for row in rows], device=device)
    return ids, torch.arange(width, device=device) >= pads[:, None]
