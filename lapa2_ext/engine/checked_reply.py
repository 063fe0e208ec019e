"""Taking one sequence through the tries of `require=`."""

import bisect
import dataclasses
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

from lapa2_ext.checks import segments
from lapa2_ext.control import methods
from lapa2_ext.control.tries import Tries
from lapa2_ext.engine import forced
from lapa2_ext.engine.enforcing import Enforcement, Watch
from lapa2_ext.engine.options import MOST_SAMPLES, max_new_tokens
from lapa2_ext.engine.result import FinishReason, Result
from lapa2_ext.engine.sequence import Sequence
from lapa2_ext.hf import models, support
from lapa2_ext.prompts.replies import is_tool_call
from lapa2_ext.prompts.vocabulary import vocabulary_of

if TYPE_CHECKING:
    from lapa2_ext.engine.engine import Engine

# From the first probability on, a full stop may end a sentence early. From the second, a later one
# is better than a likelier one.
_LEAST_STOP, _LIKELY_STOP = 0.002, 0.05


class CheckedReply:
    """It sets the sequence up for its first pass. After each pass, call `goes_on`."""

    result: Result  # once it does not go on

    def __init__(self, engine: "Engine", sequence: Sequence) -> None:
        self._engine, self._sequence, self._group = engine, sequence, sequence.group
        self._tools, self._constraints = engine.tools_of(sequence.group), sequence.constraints
        self._passes = self._tries()
        next(self._passes)

    def goes_on(self) -> bool:
        """Whether the sequence has been set up for another pass."""
        return next(self._passes, False)

    def _tries(self) -> Iterator[bool]:
        engine, sequence, group = self._engine, self._sequence, self._group
        options, seed, samples = sequence.options, sequence.seed, bool(engine.setting("do_sample"))
        can_guide = support.unsupported_reason(engine.model) is None
        tries = Tries[Result](group.prompt, group.steering, samples, can_guide)
        self._mender = tries.mender
        for own in tries:
            if own.number:
                try:
                    sequence.group = engine.prepare(own.prompt, own.steering.replace(require=()))
                except ValueError:  # the window has no room for a reminder
                    sequence.group = group
            sequence.options = (
                engine.with_sampling(options) if own.samples and not samples else options
            )
            sequence.seed = seed._replace(sample=seed.sample + own.number * MOST_SAMPLES)
            draft, watch = yield from self._draft(stops_long=not own.is_last)
            if self._is_call(draft):
                tries.exempt(draft)
            elif (mended := self._mended(draft, watch.has_stopped)) is not None:
                tries.judge(mended.answer, mended)
            else:
                tries.judge(draft.answer, draft, is_fragment=watch.has_stopped)
        best, failed, count = tries.best()
        if failed and (fallback := group.steering.fallback) is not None:
            best = Result(group.prompt, fallback, self._encode(fallback))
        self.result = dataclasses.replace(best, prompt=group.prompt, failed=failed, tries=count)

    def _draft(self, stops_long: bool) -> Generator[bool, None, tuple[Result, Watch]]:
        """The model writes freely. If it breaks what can be enforced, it goes back to there."""
        mender, watch = self._mender, Watch(self._mender, self._answer_of, stops_long)
        # With tools, the first words may turn out to be a call.
        draft = yield from self._pass(None if self._tools else watch, [])
        is_whole = draft.finish_reason == "stop" and not watch.has_stopped
        restarts = mender.must_restart(draft.answer, is_whole)
        if (
            self._is_call(draft)
            or not draft.answer.strip()
            or not (restarts or mender.has_banned(draft.answer))
        ):
            return draft, watch
        ids, first = draft.token_ids, self._answer_start(draft)
        if restarts:
            kept = ids[:first] + self._encode(mender.restart_of(draft.answer))
        else:
            ends = range(first + 1, len(ids) + 1)
            kept = ids[
                : first
                + bisect.bisect(
                    ends, False, key=lambda n: mender.has_banned(self._answer_of(ids[:n]))
                )
            ]
        setting = models.generation_setting(
            self._engine.model, self._sequence.options, "eos_token_id"
        )
        watch = Enforcement(watch, self._engine.tokenizer, kept, first, models.token_list(setting))
        return (yield from self._pass(watch, kept[:-1])), watch

    def _pass(self, watch: Watch | None, known: list[int]) -> Generator[bool, None, Result]:
        """`known` tokens can be read in one pass, unless a method needs each one's probability."""
        sequence = self._sequence
        known = [] if methods.combines(self._engine.method) else known[: self._most_tokens() - 1]
        sequence.tokens, sequence.finish_reason, sequence.history = known, None, None
        sequence.constraints = (*self._constraints, watch) if watch else self._constraints
        yield True
        return self._engine.result(sequence.group, sequence.tokens, sequence.finish_reason)

    def _mended(self, draft: Result, was_stopped: bool) -> Result | None:
        reasoning = draft.token_ids[: self._answer_start(draft)]

        def fits(answer: str) -> bool:
            return len(reasoning) + len(self._encode(answer)) <= self._most_tokens()

        is_cut = was_stopped or draft.finish_reason == "length"
        answer = self._mender.mended(draft.answer, is_cut, fits, lambda: self._shortened(draft))
        if answer is None or answer == draft.answer:
            return None if answer is None else draft
        is_limited = draft.finish_reason == "length" and not self._mender.is_too_long(draft.answer)
        reason: FinishReason = "length" if is_limited else "stop"
        ids = reasoning + self._encode(answer)
        return Result(draft.prompt, draft.reasoning + answer, ids, draft.reasoning, reason)

    def _shortened(self, draft: Result) -> Iterator[str]:
        """The draft up to each place where the model would have liked a full stop, best first."""
        vocabulary, ids = vocabulary_of(self._engine.tokenizer), draft.token_ids
        stops = [x for text in (".", ". ", "。") for x in vocabulary.spelling(text)]
        if not stops or len(ids) < 2:
            return
        (logits,) = forced.logits(self._engine, self._sequence.group.requests[:1], [ids])
        chances, choices = logits.float().softmax(dim=1)[:, stops].max(dim=1)
        likely = [(min(x, _LIKELY_STOP), count) for count, x in enumerate(chances.tolist())]
        for _, count in sorted((x for x in likely if x[0] >= _LEAST_STOP), reverse=True):
            text = self._answer_of(ids[:count])
            if text[-1:].isalnum() and not segments.is_inside_a_word(draft.answer, len(text)):
                yield text + vocabulary.texts[stops[int(choices[count])]].strip()

    def _answer_start(self, draft: Result) -> int:
        """The number of its tokens that are reasoning."""
        counts, group = range(len(draft.token_ids)), self._sequence.group
        return bisect.bisect_left(
            counts,
            len(draft.reasoning),
            key=lambda n: len(self._engine.result(group, draft.token_ids[:n]).text),
        )

    def _answer_of(self, ids: list[int]) -> str:
        return self._engine.result(self._sequence.group, ids).answer

    def _encode(self, text: str) -> list[int]:
        engine = self._engine
        return (
            engine.builder.encoder.continuation(text)
            if engine.joins(self._group)
            else engine.builder.encoder.text(text)
        )

    def _most_tokens(self) -> int:
        return max_new_tokens(self._sequence.options, len(self._sequence.group.ids))

    def _is_call(self, draft: Result) -> bool:
        return is_tool_call(
            self._engine.tokenizer, draft.token_ids[self._answer_start(draft) :], self._tools
        )
