import math

import torch

from lapa2_ext.control.boosts import Boost, Boosts


def test_spans_skip_padding_and_lengths_ignore_it():
    real = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1]]).bool()
    boosts = Boosts.of(
        [[Boost(range(1, 3), 0.5)], [Boost(range(1, 3), 2), Boost(range(1), 1)]], real
    )
    assert boosts.spans.tolist() == [[[3, 5], [0, 0]], [[1, 5], [0, 1]]]
    expected = [
        [[0, 0], [0.5 * math.log(5 / 2), 0]],
        [[0, 0], [2 * math.log(5 / 2), math.log(5)]],
    ]
    torch.testing.assert_close(boosts.bias(torch.tensor([0, 1])), torch.tensor(expected))


def test_lengths_stay_exact_when_the_default_dtype_is_half():
    torch.set_default_dtype(torch.bfloat16)
    try:
        boosts = Boosts.of([[Boost(range(3), 1.0)]], torch.ones(1, 4110, dtype=torch.bool))
        bias = boosts.bias(torch.tensor([1]))
    finally:
        torch.set_default_dtype(torch.float32)
    assert bias.dtype == torch.float32
    assert math.isclose(bias.item(), math.log(4111 / 3), rel_tol=1e-6)
