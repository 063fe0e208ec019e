"""Running a method over the steps of one batch."""

import torch
from torch import Tensor

from lapa2_ext.control import methods


class Combiner:
    def __init__(self, method: methods.Method, rows: int, new_tokens: int) -> None:
        self._method, self._rows, self._new_tokens = method, rows, new_tokens
        self._step = 0
        self._log_p: Tensor
        self._history: Tensor

    def scores(self, logits: Tensor, last_tokens: Tensor) -> Tensor:
        """`logits` holds one branch's rows after another's. `last_tokens` is what they followed."""
        if not methods.combines(self._method):
            return logits
        logits = logits.unflatten(0, (-1, self._rows))
        if self._step == 0:
            self._history = logits.new_empty(len(logits), self._rows, self._new_tokens)
            self._log_p = logits.new_empty(logits.shape)
        else:
            chosen = last_tokens[:, None].expand(len(logits), -1, -1)
            self._history[..., self._step - 1] = self._log_p.gather(2, chosen)[..., 0]
        torch.log_softmax(logits, dim=2, out=self._log_p)
        scores = self._method.combine(logits, self._history[..., : self._step])
        self._step += 1
        if not isinstance(scores, Tensor) or scores.shape != logits.shape[1:]:
            found = list(scores.shape) if isinstance(scores, Tensor) else scores
            raise ValueError(
                f"{type(self._method).__name__}.combine() must return scores of shape "
                f"{list(logits.shape[1:])}, not {found}"
            )
        return scores.float()
