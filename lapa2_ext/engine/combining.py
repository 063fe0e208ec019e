"""Running a method over the steps of one batch."""

import torch
from torch import Tensor

from lapa2_ext.control.methods import Method


class Combiner:
    def __init__(self, method: Method, history: Tensor, step: int = 0) -> None:
        """`history` is [branches, rows, room for every new token], and is filled up to `step`."""
        self._method, self._history, self._step = method, history, step
        self._log_p = history.new_empty(0)

    def scores(self, logits: Tensor) -> Tensor:
        """From [branches, rows, vocabulary]."""
        torch.log_softmax(logits, dim=2, out=self._log_p)
        scores = self._method.combine(logits, self._history[..., : self._step])
        if not isinstance(scores, Tensor) or scores.shape != logits.shape[1:]:
            found = list(scores.shape) if isinstance(scores, Tensor) else scores
            raise ValueError(
                f"{type(self._method).__name__}.combine() must return scores of shape "
                f"{list(logits.shape[1:])}, not {found}"
            )
        return scores.float()

    def append(self, tokens: Tensor) -> None:
        """Those that were chosen from the last scores, [rows]."""
        chosen = tokens[:, None].expand(len(self._log_p), -1, -1)
        self._history[..., self._step] = self._log_p.gather(2, chosen)[..., 0]
        self._step += 1
