import math

import torch

from lapa2_ext import LengthAware
from lapa2_ext.attention.layers import Layers
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.control.spans import TokenSpan


def lengths(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_each_row_has_its_own_length_and_padding_does_not_count():
    real = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1]]).bool()
    rows = [
        [TokenSpan(range(1, 3), LengthAware(0.5))],
        [
            TokenSpan(range(1, 3), LengthAware(1), 2),
            TokenSpan(range(1), LengthAware(1, prefill=True)),
        ],
    ]
    metadata = SpanTable.of(rows, real, Layers(1)).metadata(lengths(9, 7), queries=2)
    assert metadata.spans.tolist() == [[[3, 5], [0, 0]], [[1, 5], [0, 1]]]
    expected = [
        [[0.5 * math.log(6 / 2), 0], [0.5 * math.log(7 / 2), 0]],
        [[0, math.log(4)], [2 * math.log(5 / 2), math.log(5)]],
    ]
    torch.testing.assert_close(metadata.bias[:, 0], torch.tensor(expected))


def test_lengths_stay_exact_when_the_default_dtype_is_half():
    torch.set_default_dtype(torch.bfloat16)
    try:
        real = torch.ones(1, 4110, dtype=torch.bool)
        table = SpanTable.of([[TokenSpan(range(3), LengthAware(1))]], real, Layers(1))
        bias = table.metadata(lengths(4111)).bias
    finally:
        torch.set_default_dtype(torch.float32)
    assert bias.dtype == torch.float32
    assert math.isclose(bias.item(), math.log(4111 / 3), rel_tol=1e-6)
