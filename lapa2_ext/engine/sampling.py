"""Drawing tokens, with a random stream of its own for each sample.

Each candidate gets an exponential waiting time, and the highest probability per time wins. Unlike a
search in the cumulative distribution, this lets rounding change the choice only at a near tie. The
race is run twice, among blocks of the vocabulary and then within the winning block, so a token
takes 2·√vocabulary random numbers.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_STEPS_AT_ONCE = 32  # few copies to the device


class Sampler:
    def __init__(self, streams: Sequence[Sequence[int]]) -> None:
        """Each row's stream is named by numbers, such as a seed, a prompt's and a sample's."""
        self._generators = [np.random.default_rng(list(stream)) for stream in streams]
        self._times: list[Tensor] = []

    def draw(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """A token for each row, and whether the row's scores were a distribution at all."""
        rows, vocabulary = scores.shape
        side = math.isqrt(vocabulary - 1) + 1
        first, second = self._next_times(side, scores.device)
        padded = torch.nn.functional.pad(scores.softmax(dim=1), (0, side * side - vocabulary))
        blocks = padded.view(rows, side, side)
        totals = blocks.sum(dim=2)
        block = (totals / first).argmax(dim=1)
        within = (blocks[torch.arange(rows, device=scores.device), block] / second).argmax(dim=1)
        return block * side + within, totals[:, 0].isfinite()

    def _next_times(self, side: int, device: torch.device) -> Tensor:
        if not self._times:
            shape = (_STEPS_AT_ONCE, 2, side)
            drawn = [stream.standard_exponential(shape, np.float32) for stream in self._generators]
            times = torch.from_numpy(np.stack(drawn, axis=2)).clamp(min=1e-30)
            self._times = list(times.to(device))
        return self._times.pop(0)


def random_seed(given: int | None) -> int:
    """With none given, it follows `torch.manual_seed`."""
    return int(torch.randint(2**63 - 1, (), device="cpu")) if given is None else given % 2**64
