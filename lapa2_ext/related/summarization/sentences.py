"""A document as sentences, in time that grows linearly."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from syntok import segmenter
from syntok.tokenizer import Tokenizer

from lapa2_ext.related.summarization.summarizer import Ids, Summarizer


class Sentence(NamedTuple):
    ids: Ids
    words: list[str]


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def sentences_of(summarizer: Summarizer, document: str) -> Iterator[Sentence]:
    """One that is longer than the window comes in parts."""
    for text in _split(document):
        ids = summarizer.encode(f" {text}")
        for first in range(0, len(ids), summarizer.room):
            part = ids[first : first + summarizer.room]
            yield Sentence(part, words_of(text if part == ids else summarizer.decode(part)))


def _split(document: str) -> Iterator[str]:
    tokenizer = Tokenizer(replace_not_contraction=False)
    for paragraph in re.split(r"\n[^\S\n]*\n", document):
        text = " ".join(paragraph.split())
        starts = [tokens[0].offset for tokens in segmenter.segment(tokenizer.tokenize(text))]
        for start, stop in itertools.pairwise([0, *starts[1:], len(text)]):
            if sentence := text[start:stop].strip():
                yield sentence
