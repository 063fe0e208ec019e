"""`require=`: which tries a reply gets, and which of them it keeps. It knows no model."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from lapa2_ext.checks.check import Check
from lapa2_ext.checks.mending import Mender
from lapa2_ext.checks.rules import in_words, rules_for
from lapa2_ext.checks.texts import folded
from lapa2_ext.checks.verdict import Verdict, verdict
from lapa2_ext.control.messages import (
    Messages,
    last_question,
    systems_of,
    text_of,
    with_rule_repeated,
)
from lapa2_ext.control.schedules import Constant
from lapa2_ext.control.spans import Span
from lapa2_ext.control.steering import Steering

T = TypeVar("T")

SAMPLING = {"temperature": 0.8, "top_k": 40}  # for a try that samples, if the call is greedy
_REMINDER = "(In your answer to this, follow the rule: {})"  # a bare rule would get the answer
_SUPPRESSED = Constant(-4.0, prefill=True)
_MOST_SPANS = 3  # that a try adds for rules, and for earlier replies. The kernels take 8 in all


class Help(NamedTuple):
    """What a try gets beyond the call's own settings."""

    boost: float = 0.0  # on the broken rules, as a factor on the call's
    reminder: bool = False  # they are repeated after the user's last message
    suppresses: bool = False  # earlier replies that break them, which the model would copy
    guidance: float = 0.0
    samples: bool = False


# From the second try on. Those that sample are then repeated. docs/require.md has figures.
LADDER: Sequence[Help] = (
    Help(1.4, reminder=True, suppresses=True),
    Help(1.4, reminder=True, suppresses=True, guidance=1, samples=True),
    Help(1.6, guidance=1),
    Help(1.0, reminder=True, samples=True),
)


class Try(NamedTuple):
    number: int  # from 0
    prompt: str | Messages
    steering: Steering
    samples: bool
    is_last: bool


class Tries(Generic[T]):
    """Iterate over it, and `judge` the reply of each try. It ends at the first that passes."""

    def __init__(
        self, prompt: str | Messages, steering: Steering, samples: bool, can_guide: bool
    ) -> None:
        self._prompt, self._steering, self._question = prompt, steering, last_question(prompt)
        self._samples, self._can_guide = samples, can_guide
        self._rules = systems_of(prompt) or steering.texts()
        applying = (x for x in steering.require if x.applies_to(self._question))
        self.checks = [Check(x.test, x.rule, name=x.name) for x in applying]
        # An opening or an ending must not put a text of `never` into the reply.
        banned = [folded(text) for text in steering.never]
        own = [prompt] if isinstance(prompt, str) else map(text_of, prompt)
        self._whole = "\0".join([*own, *steering.texts()])
        enforced = [
            x for x in self.checks if not any(y in folded(x.demanded or "") for y in banned)
        ]
        self.mender = Mender(enforced, self._whole)
        self._judged: list[tuple[Verdict, bool, T]] = []
        self._first_answer: str | None = None

    def __iter__(self) -> Iterator[Try]:
        ladder = itertools.chain([Help()], LADDER, itertools.cycle(x for x in LADDER if x.samples))
        greedy = []
        while len(self._judged) < self._steering.tries and not self._has_passed():
            given = next(ladder)
            own, samples = self._helped_by(given), given.samples or self._samples
            if samples or own not in greedy:
                greedy += [own] * (not samples)
                number = len(self._judged)
                yield Try(number, *own, samples, number + 1 == self._steering.tries)

    def judge(self, answer: str, reply: T, is_fragment: bool = False) -> None:
        """A fragment was stopped when it had failed, and is kept only if there is nothing else."""
        self._first_answer = self._first_answer or answer
        found = verdict(answer, self.checks, self._rules, self._question, self._first_answer)
        if self.mender.says_nothing(answer):
            found = found._replace(fault="says nothing")
        if is_fragment and found.is_good:
            found = found._replace(fault="is cut off")
        self._judged.append((found, is_fragment, reply))

    def exempt(self, reply: T) -> None:
        """For a tool call."""
        self._judged.append((Verdict([], None), False, reply))

    def best(self) -> tuple[T, list[str], int]:
        """The reply to keep, what it still breaks, and the number of tries."""
        found, _, reply = min(
            self._judged, key=lambda x: (x[1], bool(x[0].fault), len(x[0].failed))
        )
        unsound = [f"sound: it {found.fault}"] if found.fault else []
        return reply, [*found.failed, *unsound], len(self._judged)

    def _has_passed(self) -> bool:
        return any(found.is_good for found, *_ in self._judged)

    def _helped_by(self, given: Help) -> tuple[str | Messages, Steering]:
        """A reply that is only unsound has had too much help, and so its next try gets none."""
        prompt, steering = self._prompt, self._steering
        names = {name for found, *_ in self._judged for name in found.failed}
        if not (broken := [check for check in self.checks if check.name in names]):
            return prompt, steering
        rules = [rules_for(check, self._rules) for check in broken]
        if given.reminder and steering.is_chat(prompt):
            # To repeat a forbidden word would invite it.
            pairs = (x for x in zip(broken, rules, strict=True) if x[0].parsed.kind != "never")
            said = dict.fromkeys(x for check, own in pairs for x in own or [in_words(check)])
            if reminder := " ".join(filter(None, said)):
                chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
                prompt = with_rule_repeated(chat, _REMINDER.format(reminder))
        if steering.boost <= 0 or not given.boost:
            return prompt, steering
        steering = steering.replace(
            guidance=max(steering.guidance, given.guidance * self._can_guide)
        )
        texts = [text for text in dict.fromkeys(itertools.chain(*rules)) if text in self._whole]
        if not 0 < len(texts) <= _MOST_SPANS:
            texts = [] if steering.spans else [rule.strip() for rule in self._rules]
        if not (texts and steering.has_rule(prompt)):
            return prompt, steering.replace(boost=steering.boost * given.boost)
        spans = [*(steering.spans or ()), *(Span(text, boost=given.boost) for text in texts)]
        spans += _replies_that_break(broken, prompt) if given.suppresses else ()
        return prompt, steering.replace(spans=spans)


def _replies_that_break(checks: Sequence[Check], prompt: str | Messages) -> list[Span]:
    """The last few, as spans to suppress."""
    messages = [] if isinstance(prompt, str) else prompt
    replies = (
        Span(schedule=_SUPPRESSED, message=-count)
        for count, message in enumerate(reversed(messages), start=1)
        if count > 1 and message["role"] == "assistant" and (text := text_of(message)).strip()
        if not all(check(text) for check in checks)
    )
    return [*itertools.islice(replies, _MOST_SPANS)]


def warn_of(failures: Sequence[Sequence[str]], replies: int) -> None:
    """Once, for all the replies of a call that still break something and have no fallback."""
    if failures:
        names = ", ".join(dict.fromkeys(itertools.chain(*failures)))
        which = "the reply" if replies == 1 else f"{len(failures)} of {replies} replies"
        # `warn` would show a chat's second failure of the same kind no more.
        message = f"no try passed for {which}; what still fails is {names:.300}"
        warnings.warn_explicit(message, UserWarning, "lapa2_ext", 0, module=__name__)
