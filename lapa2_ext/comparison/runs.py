"""Running each setting's cases, and judging or measuring what comes of them."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lapa2_ext.checks.verdict import Verdict, verdict
from lapa2_ext.comparison.cases import Case
from lapa2_ext.control.messages import Messages, last_question
from lapa2_ext.engine.engine import Engine
from lapa2_ext.engine.result import Result
from lapa2_ext.evaluation import rates
from lapa2_ext.evaluation.evaluate import evaluate
from lapa2_ext.evaluation.shares import Watcher
from lapa2_ext.hf import models

PLAIN, REPEATED, DEFAULT = "no steering", "the rule repeated", "the default"

Cases = Mapping[str, Sequence[Case]]  # by the setting's name


@dataclass(frozen=True)
class Reply:
    prompt: str | Messages
    text: str
    checks: dict[str, bool] = field(default_factory=dict)  # whether each of its own holds
    fault: str | None = None  # why it is not sound
    is_cut: bool = False  # by the limit on new tokens

    @property
    def verdict(self) -> Verdict:
        return Verdict([name for name, x in self.checks.items() if not x], self.fault)


class Curve(NamedTuple):
    """The boosted text's share of the attention, as a mean over texts, layers and heads."""

    lengths: list[int]
    shares: list[float]
    size: float  # its tokens, on average
    alpha: float | None  # if the paper predicts the share


@dataclass(frozen=True)
class Run:
    """One setting's results."""

    replies: list[Reply]
    figures: dict[str, Any]  # as `evaluate` names them
    curve: Curve | None = None
    required: list[str] = field(default_factory=list)  # the checks that `require` enforced

    @property
    def good(self) -> int:
        """The sound replies in which every check holds."""
        return sum(reply.verdict.is_good for reply in self.replies)

    def passed(self, check: str) -> tuple[int, int]:
        """Of the replies that have this check, how many pass it, and how many there are."""
        results = [x.checks[check] for x in self.replies if check in x.checks]
        return sum(results), len(results)


def name_of_unchanged(cases: Sequence[Case]) -> str:
    """Of the setting that changes nothing. "The default" is that for rules alone."""
    steering = cases[0].steering
    if steering.heads is not None:
        return "calibrated heads"
    name = type(steering.schedule_of(cases[0].prompt)).__name__
    return DEFAULT if name == "RuleGain" else name


def options_for(cases: Sequence[Case], max_new_tokens: int, samples: int | None) -> dict[str, Any]:
    """Checks need replies that end by themselves, and curves need 16 texts of one length."""
    options = {"max_new_tokens": max_new_tokens, "do_sample": True}
    if any(case.checks for case in cases):
        return options | {"do_sample": bool(samples), "num_return_sequences": samples or 1}
    samples = samples or -(-16 // len(cases))
    return options | {"min_new_tokens": max_new_tokens, "num_return_sequences": samples}


@dataclass(frozen=True)
class Runner:
    engine: Engine
    seed: int
    evaluation: Mapping[str, Any] | None = None  # keywords of `evaluate`, for a run with no checks

    def run(self, shared: Sequence[Case], tried: Cases) -> dict[str, Run]:
        """`shared` has what all settings have in common. The baselines are made from it."""
        plain = [case.unsteered() for case in shared]
        if not any(case.checks for case in shared):
            return {name: self._measured(x) for name, x in self._each({PLAIN: plain, **tried})}
        runs: dict[str, Run] = {}
        baselines = {PLAIN: plain, REPEATED: [x.with_rule_repeated().unsteered() for x in shared]}
        for name, cases in self._each({**baselines, **tried}):
            replies = self._judged(shared, self._write(cases), runs.get(PLAIN))
            required = sorted({check.name for case in cases for check in case.steering.require})
            runs[name] = Run(
                replies, rates.of_verdicts([x.verdict for x in replies]), None, required
            )
        return runs

    def _each(self, settings: Cases) -> Iterator[tuple[str, Sequence[Case]]]:
        """Every case is checked before the first one runs."""
        for cases in settings.values():
            for number, case in enumerate(cases):
                self.engine.prepare(case.prompt, case.steering, f"prompt {number}")
        for number, (name, cases) in enumerate(settings.items(), start=1):
            print(f"running {number} of {len(settings)}: {name}", file=sys.stderr)
            yield name, cases

    def _judged(
        self, cases: Sequence[Case], results: list[Result], plain: Run | None
    ) -> list[Reply]:
        replies = []
        for number, (case, result) in enumerate(zip(self._by_sample(cases), results, strict=True)):
            known = plain.replies[number].text if plain else result.answer
            about = case.boosted_texts, last_question(case.prompt), known
            failed, fault = verdict(result.answer, case.checks, *about)
            applying = (check for check in case.checks if check.applies_to(about[1]))
            checks = {check.name: check.name not in failed for check in applying}
            is_cut = result.finish_reason == "length"
            replies.append(Reply(case.prompt, result.answer, checks, fault, is_cut))
        return replies

    def _measured(self, cases: Sequence[Case]) -> Run:
        model = self.engine.model
        watcher = Watcher(
            min(models.context_length(model) or 2**20, 2**24), models.device_of(model)
        )
        results, figures = self._write([case.watched_by(watcher) for case in cases]), {}
        if self.evaluation is not None:
            texts = [
                {**vars(result), "model": model.name_or_path, "prefix": case.boosted_texts}
                | {"system": case.steering.texts() if case.steering.chat else None}
                for result, case in zip(results, self._by_sample(cases), strict=True)
            ]
            figures = evaluate(texts, **self.evaluation)
        alpha, *others = {case.alpha for case in cases}
        curve = Curve(*watcher.curve(), None if others else alpha)
        return Run([Reply(x.prompt, x.text) for x in results], figures, curve)

    def _write(self, cases: Sequence[Case]) -> list[Result]:
        prompts, steerings = [x.prompt for x in cases], [x.steering for x in cases]
        return self.engine.run_all(prompts, steerings, self.seed)

    def _by_sample(self, cases: Sequence[Case]) -> list[Case]:
        return [case for case in cases for _ in range(self.engine.samples)]
