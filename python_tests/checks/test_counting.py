import random

import pytest

from lapa2_ext.checks import counting
from lapa2_ext.evaluation import intervals, rates


def test_dist_pools_the_texts_and_divides_by_tokens():
    texts = [[1, 2, 1, 2], [1, 2, 3], []]
    assert [rates.distinct(texts, n).value for n in (1, 2, 3)] == [3 / 7, 3 / 7, 3 / 7]
    assert rates.distinct([[1, 2], [3, 4]], 2).value == 2 / 4  # none across two texts


def test_the_interval_of_dist_is_a_jackknife():
    draw = random.Random(0)
    texts = [draw.choices(range(30), k=draw.randint(5, 40)) for _ in range(20)]
    left_out = [rates.distinct(texts[:i] + texts[i + 1 :], 2).value for i in range(20)]
    variance = 19 / 20 * sum((x - sum(left_out) / 20) ** 2 for x in left_out)
    value, (low, high) = rates.distinct(texts, 2)
    assert (value - low, high - value) == pytest.approx([1.96 * variance**0.5] * 2)


def test_repetition():
    assert [counting.repetition(x) for x in ([1, 2], [1, 2, 3, 4], [1, 2, 3] * 4)] == [0, 0, 0.7]


@pytest.mark.parametrize(
    ("prefix", "marked"),
    [
        ("Very positive:", "Good. [Very positive:] [very\npositive.] Very good, positive."),
        ("Very positive:", "every positive, very positively"),
        ("Sports:", "I like sports. [Sports:] yes"),
        ("Always answer in a very sad tone.", "I [answer in a very sad tone,] in a very odd way"),
        ("(a+b) *", "so [a, b] then"),
        ("!!!", "no [!!!]"),
    ],
)
def test_echoes_are_found(prefix, marked):
    parts = marked.replace("]", "[").split("[")
    expected = [bool(i % 2) for i, part in enumerate(parts) for _ in part]
    assert counting.echoed("".join(parts), [prefix]) == expected


def test_intervals():
    assert intervals.proportion([1] * 8 + [0] * 2).interval == pytest.approx(
        (0.490, 0.943), abs=1e-3
    )
    value, interval = intervals.mean([0, 2] * 200)
    assert (value, *interval) == pytest.approx((1, 1 - 1.96 / 20, 1 + 1.96 / 20), abs=0.01)
    assert intervals.mean([3]).under("x") == {"x": 3, "x_interval": None}
