"""Requests as the tensors of one batch."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lapa2_ext.attention.metadata import Layers
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.hf.soft import Placed
from lapa2_ext.prompts.requests import Request


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # [rows, width], padded on the left
    real: Tensor  # bool [rows, width]
    table: SpanTable
    soft: list[Placed]
    requests: Sequence[Request]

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
        table = SpanTable.of([x.spans for x in requests], slots, layers)
        return cls(ids, real, table, soft, requests)

    def common_prefix(self) -> int:
        """How many first tokens leave the same keys and values in every row: the tokens are equal,
        and so are their biases. Each row keeps at least one token of its own."""
        if self.soft or len(self.requests) < 2:
            return 0
        columns = zip(*(x.ids[:-1] for x in self.requests), strict=False)
        length = sum(1 for _ in itertools.takewhile(lambda ids: len({*ids}) == 1, columns))
        return min(length, *map(self.requests[0].steered_alike, self.requests[1:]))

    def padded_after(self, length: int) -> "Batch":
        """With the padding after the first `length` tokens, which must be common to all rows."""
        ids, real = left_padded([x.ids[length:] for x in self.requests], self.ids.device)
        first = ids.new_tensor(self.requests[0].ids[:length]).expand(len(ids), -1)
        real = torch.nn.functional.pad(real, (length, 0), value=True)
        table = SpanTable.of([x.spans for x in self.requests], real, self.table.layers)
        return Batch(torch.cat([first, ids], dim=1), real, table, [], self.requests)


def left_padded(rows: Sequence[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids, and which of them are real."""
    width = max(map(len, rows))
    pads = torch.tensor([width - len(row) for row in rows], device=device)
    # Padding repeats the row's first token, so a repetition penalty sees no foreign one.
    ids = torch.tensor([row[:1] * (width - len(row)) + row for row in rows], device=device)
    return ids, torch.arange(width, device=device) >= pads[:, None]
