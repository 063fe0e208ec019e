import pytest

from lapa2_ext import evaluate

ROWS = [
    {"text": "The cats sat.", "summary": "the cat sat on the mat", "length": 6},
    {"text": "It rained and", "highlights": "It rained and", "length": "3"},
]


def test_rouge_and_length_by_hand():
    figures = evaluate(ROWS, metrics="rouge,length", tokenizer="openai-community/gpt2")
    assert figures["rouge1"] == pytest.approx((2 / 3 + 1) / 2)
    assert figures["rouge2"] == pytest.approx((4 / 7 + 1) / 2)
    assert (figures["length_error"], figures["sentence_end"]) == (1.5, 0.5)


@pytest.mark.parametrize(
    ("rows", "metric", "message"),
    [
        ([*ROWS, {"text": "A."}], "rouge", "which text 2 lacks"),
        ([{"text": "A."}], "length", "a 'length' field"),
        (ROWS, "length", "needs a --tokenizer"),
    ],
)
def test_what_is_missing_is_named(rows, metric, message):
    with pytest.raises(ValueError, match=message):
        evaluate(rows, metrics=metric)
