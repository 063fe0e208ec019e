import math

import pytest
import torch

from lapa2_ext.engine.sampling import RandomStream, draw


@pytest.mark.parametrize("vocabulary", [2, 9, 11, 50])
def test_draws_follow_the_distribution(vocabulary):
    torch.manual_seed(0)
    scores = torch.randn(vocabulary)
    scores[2::3] = -math.inf
    streams = [RandomStream((7, row)) for row in range(500)]
    tokens = torch.cat([draw(scores.expand(500, -1), streams)[0] for _ in range(80)])
    counts, expected = tokens.bincount(minlength=vocabulary), scores.softmax(0) * len(tokens)
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()


def test_a_stream_does_not_depend_on_its_batch_or_repeat_itself():
    def draws(names, skipped=0):
        streams = [RandomStream(name, skipped) for name in names]
        return torch.stack([draw(torch.zeros(len(names), 999), streams)[0] for _ in range(70)])

    batch = draws([(1, 0, 0), (1, 0, 1), (1, 1, 0)])
    assert torch.equal(batch[:, 1:2], draws([(1, 0, 1)]))
    assert torch.equal(batch[9:, 1:2], draws([(1, 0, 1)], skipped=9)[:-9])
    assert len(batch.unique()) > 170


def test_scores_that_are_no_distribution_are_flagged():
    scores = torch.zeros(4, 10)
    scores[1, 9], scores[2], scores[3, 4] = math.nan, -math.inf, math.inf
    tokens, valid = draw(scores, [RandomStream([row]) for row in range(4)])
    assert valid.tolist() == [True, False, False, False]
    assert tokens.max() < 10
