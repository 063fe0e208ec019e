"""Guidance: from the logits with and without a span to scores that lean towards the span."""

import math

import torch
from torch import Tensor

PLAUSIBLE = 0.05  # of the likeliest token's probability


def guided(logits: Tensor, masked_logits: Tensor, strength: Tensor) -> Tensor:
    """ln p + strength * (ln p - ln p'), over the last axis.

    A token that p finds implausible gains no more than the least of the plausible ones, so it never
    overtakes one of them, and its score stays finite. Rows of strength 0 keep their logits.
    """
    log_p = logits.float().log_softmax(dim=-1)
    gain = (log_p - masked_logits.float().log_softmax(dim=-1)).nan_to_num(
        0, 0, 0
    )  # of banned tokens
    plausible = log_p >= log_p.amax(dim=-1, keepdim=True) + math.log(PLAUSIBLE)
    least = gain.where(plausible, torch.inf).amin(dim=-1, keepdim=True)
    scores = log_p + strength * gain.where(plausible, gain.minimum(least))
    return scores.where(strength != 0, logits.float())
