"""Cutting each long text down to the passage that says most about its label.

A text's beginning often says little, as when a review opens with the plot. So tokens are scored as
by naive Bayes, and the best run that begins a sentence is kept.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

_SMOOTHING = 5  # pseudo-counts, so that a rare token is little evidence
_SENTENCE_ENDS = tuple(".!?\n\u3002")


class Example(NamedTuple):
    ids: list[int]  # at least two, because the first has no query to predict it
    label: int


def telling_passages(
    examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase, length: int
) -> list[Example]:
    tokens = sorted({token for example in examples for token in example.ids})
    ends = np.zeros(tokens[-1] + 1, dtype=bool)
    ends[tokens] = [tokenizer.decode([token]).endswith(_SENTENCE_ENDS) for token in tokens]
    counts = np.zeros((max(example.label for example in examples) + 1, len(ends)))
    for ids, label in examples:
        np.add.at(counts[label], ids, 1)

    # Each label's rate of a token, drawn towards the rate over all labels, against that rate.
    expected = counts.sum(axis=0) * counts.sum(axis=1, keepdims=True) / counts.sum()
    evidence = np.log((counts + _SMOOTHING) / (expected + _SMOOTHING))

    def passage(ids: list[int], label: int) -> Example:
        if len(ids) <= length:
            return Example(ids, label)
        totals = np.concatenate([[0], evidence[label, ids].cumsum()])
        starts = np.concatenate([[0], np.flatnonzero(ends[ids[: -max(length // 2, 2)]]) + 1])
        best = starts[(totals[np.minimum(starts + length, len(ids))] - totals[starts]).argmax()]
        return Example(ids[best : best + length], label)

    return [passage(*example) for example in examples]
