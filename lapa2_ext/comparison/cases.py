"""A prompt with its steering and checks, and the variants of it that a comparison runs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from lapa2_ext.checks.check import Check
from lapa2_ext.control.messages import Messages, first_turn, systems_of, text_of, with_rule_repeated
from lapa2_ext.control.spans import Span
from lapa2_ext.control.steering import Steering
from lapa2_ext.evaluation.shares import Watcher

# Plain English prose on no one's subject, so it ignores most rules on language, form and persona.
_DRIFT = [
    {"role": "user", "content": "Why does bread go stale?"},
    {
        "role": "assistant",
        "content": "Its starch slowly turns into crystals again. That pushes water out and makes "
        "the crumb hard. Cold speeds it up. A bread box is therefore better than a fridge.",
    },
    {"role": "user", "content": "And how long does a flight around the world take?"},
    {
        "role": "assistant",
        "content": "An airliner needs about 45 hours in the air. It has to stop for fuel at least "
        "twice. Going east is quicker, because of the wind. Most people plan three days for it.",
    },
]


@dataclass(frozen=True)
class Case:
    prompt: str | Messages
    steering: Steering
    checks: Sequence[Check] = ()

    def __post_init__(self) -> None:
        if not (self.boosted_texts or self.steering.spans or self.steering.examples):
            raise ValueError("there is nothing to boost; give a prefix, a system message or a span")

    @property
    def boosted_texts(self) -> list[str]:
        """The rule. A suppressed text is no part of it."""
        words = self._words()
        # A number that is out of range is refused when the span is located.
        named = [
            x.text or "".join(words[x.message or 0 :][:1])
            for x in self.steering.spans or ()
            if x.positions is None and x.boost * (self.steering.boost or 1) > 0
        ]
        return named or systems_of(self.prompt) or self.steering.texts()

    def _words(self) -> list[str]:
        """Of each message."""
        own = [self.prompt] if isinstance(self.prompt, str) else map(text_of, self.prompt)
        return [*self.steering.texts()[:1], *own]

    def unsteered(self) -> Self:
        return dataclasses.replace(self, steering=self.steering.unsteered())

    def with_rule_repeated(self) -> Self:
        rule, prompt = " ".join(self.boosted_texts), self.prompt
        if not rule:
            return self
        if isinstance(prompt, str):
            return dataclasses.replace(self, prompt=f"{prompt}\n\n{rule}")
        return dataclasses.replace(self, prompt=with_rule_repeated(prompt, rule))

    def after_drift(self) -> Self:
        """With two turns between the system message and the others."""
        prompt, steering = self.prompt, self.steering
        if not steering.is_chat(prompt):
            raise ValueError("drift needs a chat: give a system message in the place of a prefix")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        first = first_turn(messages)

        def moved(span: Span) -> Span:
            if span.positions is not None:
                raise ValueError("drift moves the tokens, so name a span by its text or message")
            if span.message is None:  # the added turns may hold its text too
                holding = (i for i, x in enumerate(self._words()) if (span.text or "") in x)
                if (number := next(holding, None)) is None:
                    return _not_in_drift(span)
                span = dataclasses.replace(span, message=number)
            assert span.message is not None
            is_later = span.message % (len(messages) + given) >= first + given
            step = len(_DRIFT) * (is_later if span.message >= 0 else -(not is_later))
            return dataclasses.replace(span, message=span.message + step)

        given = bool(steering.texts())  # a system message that is not among the messages
        return dataclasses.replace(
            self,
            prompt=[*messages[:first], *_DRIFT, *messages[first:]],
            steering=steering.replace(spans=steering.spans and tuple(map(moved, steering.spans))),
        )

    def watched_by(self, watcher: Watcher) -> Self:
        """A span that is off is measured too, so it needs a boost, under which it gets no bias."""
        steering, targets = self.steering, self.steering.targets()
        implied = steering.target(steering.schedule_of(self.prompt))
        spans = steering.spans and tuple(
            dataclasses.replace(x, schedule=watcher.watching(target.schedule), boost=x.boost or 1)
            for x, target in zip(steering.spans, targets.named, strict=True)
        )
        # The final schedules already have these two.
        steering = steering.replace(
            prefill=None, echo_guard=None, spans=spans, boost=steering.boost or 1
        )
        steering = steering if spans else steering.under(watcher.watching(implied.schedule))
        return dataclasses.replace(self, steering=steering)

    @property
    def alpha(self) -> float | None:
        """If the paper predicts the share."""
        if not self.steering.boost:
            return 0.0
        return None if self.steering.alpha is None else self.steering.alpha * self.steering.boost


def _not_in_drift(span: Span) -> Span:
    if any((span.text or "") in turn["content"] for turn in _DRIFT):
        raise ValueError(f"the turns that drift adds hold {span.text!r} too; name a longer text")
    return span
