"""A summariser with its options, which turns documents into summaries a batch at a time."""

import warnings
from collections.abc import Sequence
from typing import Any

from lapa2_ext.engine.memory import BatchLimit
from lapa2_ext.engine.result import FinishReason, Result
from lapa2_ext.related.summarization import decoding, long_inputs
from lapa2_ext.related.summarization.options import DEFAULT_LONG_INPUT, LongInput, checked_count
from lapa2_ext.related.summarization.sentences import sentences_of
from lapa2_ext.related.summarization.summarizer import Ids, Summarizer

_OVERRUN = 100  # tokens past the wanted length, at which a summary is cut off
_MOST_BEAMS = 1000


class SummaryEngine:
    def __init__(
        self,
        summarizer: Summarizer,
        exact: bool,
        beams: int | None,
        long_input: str | None,
        batch_size: int,
    ) -> None:
        self._summarizer, self._exact, self._chose_long_input = summarizer, exact, bool(long_input)
        own_beams = summarizer.model.generation_config.num_beams or 1
        self.beams = checked_count("beams", own_beams if beams is None else beams)
        if self.beams > _MOST_BEAMS:
            raise ValueError(f"{self.beams:,} beams exceed the limit of {_MOST_BEAMS:,}")
        self._limit = BatchLimit(checked_count("batch_size", batch_size), "documents", "beams")
        if (long_input or DEFAULT_LONG_INPUT) not in [*LongInput]:
            raise ValueError(
                f"long_input must be one of {', '.join(LongInput)}, not {long_input!r}"
            )
        self._long_input = LongInput(long_input or DEFAULT_LONG_INPUT)
        self._warned: set[str] = set()
        if not (exact or summarizer.is_biased):
            self._warn(
                "this model was not trained for a length, so the length will not hold; "
                "train it with `lapa2 train summarizer`, or force the length with --exact"
            )

    def check(self, document: Any, length: Any) -> LongInput | None:
        """Raises for what cannot run. Returns what will be done to make the document fit."""
        summarizer = self._summarizer
        if checked_count("length", length) > summarizer.longest_summary:
            raise ValueError(
                f"a length of {length} exceeds the model's limit of {summarizer.longest_summary}"
            )
        if not isinstance(document, str) or not document.strip():
            raise ValueError(f"a document must be a text, not {document!r}")
        if len(summarizer.encode(document)) <= summarizer.room:
            return None
        if not self._chose_long_input:
            self._warn(
                f"a document is longer than the model's window of {summarizer.window} tokens, "
                f"so --long-input {self._long_input} applies"
            )
        return self._long_input

    def run(self, documents: Sequence[str], lengths: Sequence[int]) -> list[Result]:
        sources = [*map(self._fitted, documents, lengths)]
        most = [min(n + _OVERRUN, self._summarizer.longest_summary) for n in lengths]
        summaries = self._decode(sources, lengths, lengths if self._exact else most, self._exact)
        results = []
        for document, ids, limit in zip(documents, summaries, most, strict=True):
            reason: FinishReason = "length" if len(ids) == limit and not self._exact else "stop"
            results.append(
                Result(document, self._summarizer.decode(ids), ids, finish_reason=reason)
            )
        if any(result.finish_reason == "length" for result in results):
            self._warn(f"a summary did not end, and is cut off {_OVERRUN} tokens past its length")
        return results

    def _fitted(self, document: str, length: int) -> Ids:
        summarizer, room = self._summarizer, self._summarizer.room
        if len(ids := summarizer.encode(document)) <= room or self._long_input == "truncate":
            return ids[:room]
        sentences = [*sentences_of(summarizer, document)]
        if self._long_input == "select":
            return long_inputs.select(sentences, room)

        def shorten(windows: list[Ids]) -> list[Ids]:
            count, aim = len(windows), min(max(length, room // 8), room // 5)
            return self._decode(windows, [aim] * count, [room // 3] * count, exact=False)

        return long_inputs.chunk((sentence.ids for sentence in sentences), room, shorten)

    def _decode(
        self, sources: Sequence[Ids], lengths: Sequence[int], most: Sequence[int], exact: bool
    ) -> list[Ids]:
        done: list[Ids] = []

        def next_batch(size: int) -> list[Ids]:
            part = slice(len(done), len(done) + size)
            batch = sources[part], lengths[part], most[part]
            return decoding.decode(self._summarizer, *batch, exact, self.beams)

        while left := len(sources) - len(done):
            done += self._limit.run(next_batch, left)
        return done

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=4)
