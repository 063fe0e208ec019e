"""The figures of summaries: their overlap with a reference, and how they keep to a length."""

import re
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from lapa2_ext.evaluation import intervals
from lapa2_ext.evaluation.texts import Text

_ROUGES = ("rouge1", "rouge2", "rougeL")
_SENTENCE_END = re.compile(r"""[.!?\u3002\uff01\uff1f][\s"'\u2019\u201d)\]]*\Z""")


def rouge(texts: Sequence[Text]) -> dict[str, Any]:
    try:
        from rouge_score.rouge_scorer import RougeScorer
    except ImportError:
        raise RuntimeError('ROUGE needs rouge-score: run pip install "rouge-score"') from None
    scorer = RougeScorer(_ROUGES, use_stemmer=True)
    scores = [scorer.score(text.reference, text.text) for text in texts]
    figures: dict[str, Any] = {}
    for name in _ROUGES:
        figures |= intervals.mean([score[name].fmeasure for score in scores]).under(name)
    return figures


def length(texts: Sequence[Text], tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    errors = []
    for text in texts:
        if not str(text.length).isdecimal():
            raise ValueError(
                f"{text.place}: the length must be a whole number, not {text.length!r}"
            )
        tokens = tokenizer.encode(text.text, add_special_tokens=False, verbose=False)
        errors.append(abs(len(tokens) - int(text.length)))
    whole = intervals.proportion([bool(_SENTENCE_END.search(text.text)) for text in texts])
    return intervals.mean(errors).under("length_error") | whole.under("sentence_end")
