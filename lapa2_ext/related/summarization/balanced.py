"""The length-balanced data set: extracts of every length, which real summaries do not have."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lapa2_ext.related.summarization.sentences import Sentence, sentences_of, words_of
from lapa2_ext.related.summarization.summarizer import Ids, Summarizer

# In tokens: above the one, up to the other. An extract tends to fill its range, so the paper's
# (10, 30] would hold next to nothing of 15 or 20 tokens, and is split.
_RANGES = [*itertools.pairwise([0, 10, 20, 30, 50, 70, 90, 120])]
# The source's end token takes more attention in a short source. A model that has seen only long
# ones reads that as a spent budget, and stops early.
_SHORTENED_EVERY, _MOST_SPARE_SENTENCES = 4, 6


class Pair(NamedTuple):
    source: tuple[int, ...]
    summary: Ids


def balanced(summarizer: Summarizer, texts: Iterable[tuple[str, str]]) -> list[Pair]:
    """From articles with their summaries. Each range keeps equally many of its best extracts; one
    with less than a tenth of the fullest range's keeps what it has."""
    found: list[list[tuple[float, Pair]]] = [[] for _ in _RANGES]
    for number, (article, summary) in enumerate(texts):
        source = source_of(summarizer, article)
        seen = [*_within(sentences_of(summarizer, article), len(source))]
        for own, (shortest, longest) in zip(found, _RANGES, strict=True):
            recall, kept = extract(seen, words_of(summary), longest)
            if shortest < len(ids := _joined(seen, kept)) <= summarizer.longest_summary:
                turn, place = divmod(number, _SHORTENED_EVERY)
                spare = range(len(seen))[: 1 + turn % _MOST_SPARE_SENTENCES]
                read = source if place else tuple(_joined(seen, {*kept, *spare}))
                own.append((recall, Pair(read, ids)))
    count = min(len(own) for own in found if 10 * len(own) >= max(map(len, found)))
    return [pair for own in found for _, pair in sorted(own, key=lambda x: -x[0])[:count]]


def source_of(summarizer: Summarizer, article: str) -> tuple[int, ...]:
    return tuple(summarizer.encode(article)[: summarizer.room])


def extract(
    sentences: Sequence[Sentence], reference: list[str], room: int
) -> tuple[float, list[int]]:
    """Adds the sentence that most raises ROUGE-1 recall while one fits. Returns that recall, and
    the sentences' numbers."""
    missing, kept = Counter(reference), []
    left = {index: Counter(sentence.words) for index, sentence in enumerate(sentences)}
    while True:
        gains = {i: (missing & x).total() for i, x in left.items() if len(sentences[i].ids) <= room}
        if not any(gains.values()):
            break
        kept.append(best := max(gains, key=gains.__getitem__))
        missing -= left.pop(best)
        room -= len(sentences[best].ids)
    return 1 - missing.total() / max(len(reference), 1), kept


def _joined(sentences: Sequence[Sentence], numbers: Iterable[int]) -> Ids:
    return [token for number in sorted(numbers) for token in sentences[number].ids]


def _within(sentences: Iterable[Sentence], room: int) -> Iterator[Sentence]:
    for sentence in sentences:
        if (room := room - len(sentence.ids)) < 0:
            return
        yield sentence
