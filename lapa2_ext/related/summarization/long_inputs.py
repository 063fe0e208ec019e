"""Two ways to fit a long document into the window without cutting off its end."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from lapa2_ext.related.summarization.sentences import Sentence
from lapa2_ext.related.summarization.summarizer import Ids


def select(sentences: Sequence[Sentence], room: int) -> Ids:
    """The most salient sentences that fit, in their order."""
    salience, kept = _salience(sentences), []
    for index in sorted(range(len(sentences)), key=lambda i: -salience[i]):
        if len(sentences[index].ids) <= room:
            kept.append(index)
            room -= len(sentences[index].ids)
    return [token for index in sorted(kept) for token in sentences[index].ids]


def _salience(sentences: Sequence[Sentence]) -> list[float]:
    """The tf-idf cosine with the whole document, and a bonus for standing near its start."""
    spread = Counter(word for sentence in sentences for word in set(sentence.words))
    rarity = {word: math.log(1 + len(sentences) / count) for word, count in spread.items()}
    whole = {word: count * rarity[word] for word, count in spread.items()}

    def cosine(words: Iterable[str]) -> float:
        own = dict.fromkeys(words)
        length = math.hypot(*(rarity[word] for word in own))
        return sum(rarity[word] * whole[word] for word in own) / length if own else 0

    cosines = [cosine(sentence.words) for sentence in sentences]
    best = max(cosines) or 1
    return [x / best + 1 / math.sqrt(1 + i) for i, x in enumerate(cosines)]


def chunk(pieces: Iterable[Ids], room: int, shorten: Callable[[list[Ids]], list[Ids]]) -> Ids:
    """Packs the pieces into windows, and those windows' summaries again, until one is left.

    `shorten` must leave at most a third of `room` for each.
    """
    windows = _packed(pieces, room)
    while len(windows) > 1:
        windows = _packed(shorten(windows), room)
    return windows[0]


def _packed(pieces: Iterable[Ids], room: int) -> list[Ids]:
    windows: list[Ids] = [[]]
    for piece in pieces:
        if len(windows[-1]) + len(piece) > room:
            windows.append([])
        windows[-1] += piece
    return windows
