import bisect
import random
from collections import Counter

import pytest
from rouge_score.rouge_scorer import RougeScorer
from support.summarizers import document, tiny_summarizer

from lapa2_ext.related.summarization.balanced import balanced, extract
from lapa2_ext.related.summarization.sentences import sentences_of, words_of
from lapa2_ext.related.summarization.summarizer import Summarizer


@pytest.fixture(scope="module")
def summarizer():
    model, tokenizer = tiny_summarizer("t5", trained=False)
    tokenizer.model_max_length = 200
    return Summarizer(model, tokenizer)


@pytest.mark.parametrize("seed", range(5))
def test_an_extract_is_the_greedy_choice_by_rouge(summarizer, seed):
    draw, scorer, room = random.Random(seed), RougeScorer(["rouge1"]), 20
    texts, reference = [document(draw, 1) for _ in range(12)], document(draw, 6)

    def recall(chosen):
        return scorer.score(reference, " ".join(texts[i] for i in chosen))["rouge1"].recall

    def ids(chosen):
        return summarizer.encode(" ".join(texts[i] for i in sorted(chosen)))

    kept = []
    for _ in texts:
        options = [[*kept, i] for i in range(12) if i not in kept and len(ids([*kept, i])) <= room]
        kept = max([kept, *options], key=recall)
    sentences = [*sentences_of(summarizer, " ".join(texts))]
    assert extract(sentences, words_of(reference), room) == (pytest.approx(recall(kept)), kept)


def test_the_ranges_are_equally_full_and_within_the_window(summarizer):
    draw = random.Random(0)
    texts = [(document(draw, draw.randint(4, 60)), document(draw, 20)) for _ in range(60)]
    pairs = balanced(summarizer, texts)
    counts = Counter(bisect.bisect_left([10, 20, 30, 50, 70, 90], len(x.summary)) for x in pairs)
    assert len(counts) == 7 and len(set(counts.values())) == 1
    assert all(Counter(pair.summary) <= Counter(pair.source) for pair in pairs)


def test_a_quarter_of_the_long_articles_are_shortened(summarizer):
    draw = random.Random(0)
    pairs = balanced(summarizer, [(document(draw, 60), document(draw, 20)) for _ in range(60)])
    assert 0.15 < sum(len(pair.source) < summarizer.room for pair in pairs) / len(pairs) < 0.35


def test_sentences_across_abbreviations_and_wrapped_lines(summarizer):
    text = "A Title\n \nMr. Lee paid\n3.50 for it. Why? Nobody knows."
    found = [" ".join(sentence.words) for sentence in sentences_of(summarizer, text)]
    assert found == ["a title", "mr lee paid 3 50 for it", "why", "nobody knows"]
