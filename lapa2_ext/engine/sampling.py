"""Drawing tokens, with a random stream of its own for each sample.

Each candidate gets an exponential waiting time, and the highest probability per time wins. Unlike a
search in the cumulative distribution, this lets rounding change the choice only at a near tie. The
race is run twice, among blocks of the vocabulary and then within the winning block, so a token
takes 2·√vocabulary random numbers.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class RandomStream:
    def __init__(self, name: Sequence[int], skipped: int = 0) -> None:
        """It is named by numbers, such as a seed, a prompt's and a sample's. It begins after the
        draws of `skipped` tokens."""
        self._generator, self._skipped = np.random.default_rng(list(name)), skipped

    def waiting_times(self, side: int) -> np.ndarray[Any, Any]:
        shape, self._skipped = (self._skipped + 1, 2, side), 0
        times: np.ndarray[Any, Any] = self._generator.standard_exponential(shape, np.float32)[-1]
        return times


def draw(scores: Tensor, streams: Sequence[RandomStream]) -> tuple[Tensor, Tensor]:
    """A token for each row, and whether the row's scores were a distribution at all."""
    rows, vocabulary = scores.shape
    side = math.isqrt(vocabulary - 1) + 1
    times = np.stack([stream.waiting_times(side) for stream in streams], axis=1)
    first, second = torch.from_numpy(times).clamp(min=1e-30).to(scores.device)
    padded = torch.nn.functional.pad(scores.softmax(dim=1), (0, side * side - vocabulary))
    blocks = padded.view(rows, side, side)
    totals = blocks.sum(dim=2)
    block = (totals / first).argmax(dim=1)
    within = (blocks[torch.arange(rows, device=scores.device), block] / second).argmax(dim=1)
    return block * side + within, totals[:, 0].isfinite()


def random_seed(given: int | None) -> int:
    """With none given, it follows `torch.manual_seed`."""
    return int(torch.randint(2**63 - 1, (), device="cpu")) if given is None else given % 2**64
