"""The runs of `lapa2 compare`: the same records under several settings of the flags."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lapa2_ext.control.messages import Messages, text_of
from lapa2_ext.control.steering import Steering
from lapa2_ext.engine.engine import Engine, Result
from lapa2_ext.evaluation import rules
from lapa2_ext.evaluation.checks import Check
from lapa2_ext.evaluation.shares import Run, Watcher
from lapa2_ext.hf import models
from lapa2_ext.jobs import cells
from lapa2_ext.jobs.rows import InputRow, has_rule

Setting = dict[str, float]  # the values of some flags

PLAIN, REPEATED, DEFAULT = "no steering", "the rule repeated", "the default"
USUAL_FOR_CHECKS: list[Setting] = [
    *({}, {"boost": 0.6}, {"boost": 1.4}),
    *({"guidance": 1.0}, {"boost": 0.0, "guidance": 2.0}),
]
USUAL_FOR_SHARES: list[Setting] = [{"alpha": 0.5}, {"alpha": 1.0}, {}]


class Outcome(NamedTuple):
    questions: list[str]
    replies: list[str]
    verdicts: list[rules.Verdict]

    @property
    def good(self) -> int:
        return sum(x.is_good for x in self.verdicts)


def settings_to_try(*factors: Mapping[str, Sequence[float] | None]) -> list[Setting]:
    """Every choice of one flag and value from each factor that has any."""
    choices = [[{flag: x} for flag, own in one.items() for x in own or ()] for one in factors]
    combinations = itertools.product(*filter(None, choices)) if any(choices) else ()
    return [{flag: x for part in parts for flag, x in part.items()} for parts in combinations]


def boosted_texts(row: InputRow) -> list[str]:
    system = cells.systems_of(row.prompt)
    texts = system or row.steering.texts()
    if row.steering.spans is not None:
        messages = [{"content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        words = [*row.steering.texts(), *map(text_of, messages)]
        # A number that is out of range is refused when the span is located.
        texts = [x.text or "".join(words[x.message or 0 :][:1]) for x in row.steering.spans]
    if not texts:
        raise ValueError("give either --prefix or --system, or --span, or chats with a system")
    return texts


@dataclass(frozen=True)
class Comparison:
    engine: Engine
    plain: Sequence[InputRow]  # under the flags that all settings share
    tried: Mapping[str, Sequence[InputRow]]  # by the setting's name
    batch_size: int | None
    seed: int

    def by_checks(self, checks: Sequence[Check]) -> dict[str, Outcome]:
        plain = [*map(_unsteered, self.plain)]
        runs = {PLAIN: plain, REPEATED: [*map(_with_rule_repeated, plain)], **self.tried}
        samples = self._by_sample(self.plain)
        questions = [cells.last_question(row.prompt) for row in samples]
        outcomes: dict[str, Outcome] = {}
        for name, rows in _announced(runs):
            replies = [result.answer for result in self._write(rows)]
            known = outcomes[PLAIN].replies if outcomes else replies
            cases = zip(replies, map(boosted_texts, samples), questions, known, strict=True)
            verdicts = [rules.verdict(x, checks, rule, asked, y) for x, rule, asked, y in cases]
            outcomes[name] = Outcome(questions, replies, verdicts)
        return outcomes

    def by_shares(self, measure: Callable[[list[dict[str, Any]]], dict[str, Any]]) -> list[Run]:
        """`measure` gives the figures of a setting's texts."""
        model, runs = self.engine.model, []
        longest = min(models.context_length(model) or 2**20, 2**24)
        for name, rows in _announced({"no bias": [*map(_unsteered, self.plain)], **self.tried}):
            watcher = Watcher(longest, model.device)
            results = self._write([replace(x, steering=_watched(x, watcher)) for x in rows])
            texts = [
                {**vars(result), "system": row.shown["system"], "prefix": boosted_texts(row)}
                for result, row in zip(results, self._by_sample(rows), strict=True)
            ]
            alpha, *others = {_alpha_of(row.steering) for row in rows}
            curve, ending = watcher.curve(), results[0].text[-240:]
            runs.append(Run(name, None if others else alpha, *curve, measure(texts), ending))
        return runs

    def _write(self, rows: Sequence[InputRow]) -> list[Result]:
        prompts, steerings = [x.prompt for x in rows], [x.steering for x in rows]
        return self.engine.run_all(prompts, steerings, self.batch_size, self.seed)

    def _by_sample(self, rows: Sequence[InputRow]) -> list[InputRow]:
        return [row for row in rows for _ in range(self.engine.samples)]


def _announced(runs: Mapping[str, Sequence[InputRow]]) -> Iterator[tuple[str, Sequence[InputRow]]]:
    for number, (name, rows) in enumerate(runs.items(), start=1):
        print(f"running {number} of {len(runs)}: {name}", file=sys.stderr)
        yield name, rows


def _unsteered(row: InputRow) -> InputRow:
    return replace(row, steering=row.steering.replace(boost=0.0, heads=None))


def _with_rule_repeated(row: InputRow) -> InputRow:
    rule, prompt = " ".join(boosted_texts(row)), row.prompt
    repeated: str | Messages = (
        f"{prompt}\n\n{rule}" if isinstance(prompt, str) else rules.with_rule_repeated(prompt, rule)
    )
    return replace(row, prompt=repeated)


def _watched(row: InputRow, watcher: Watcher) -> Steering:
    """A span that is off is measured too, so it needs a boost, under which it gets no bias."""
    steering, targets = row.steering, row.steering.targets()
    implied = targets.system if has_rule(row.prompt, steering) else targets.prefix
    spans = steering.spans and tuple(
        replace(span, schedule=watcher.watching(target.schedule), boost=span.boost or 1)
        for span, target in zip(steering.spans, targets.named, strict=True)
    )
    # The final schedules already have these two.
    steering = steering.replace(
        prefill=None, echo_guard=None, spans=spans, boost=steering.boost or 1
    )
    return steering if spans else steering.under(watcher.watching(implied.schedule))


def _alpha_of(steering: Steering) -> float | None:
    """If the paper predicts the share."""
    if not steering.boost:
        return 0.0
    return None if steering.alpha is None else steering.alpha * steering.boost
