"""`lapa2 compare --check`: which setting makes the user's own rule hold?"""

import itertools
import shlex
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

from lapa2_ext.control.messages import Messages
from lapa2_ext.engine.engine import Result
from lapa2_ext.evaluation import rules
from lapa2_ext.evaluation.checks import Check
from lapa2_ext.jobs import cells
from lapa2_ext.jobs.schedule_flags import ScheduleFlags

_PLAIN, _REPEATED, _DEFAULT = "no steering", "the rule repeated", "the default"
_USUAL = [{}, {"boost": 0.6}, {"boost": 1.4}, {"guidance": 1.0}, {"boost": 0.0, "guidance": 2.0}]
_EXAMPLE_WIDTH = 300


class Outcome(NamedTuple):
    replies: list[str]
    verdicts: list[rules.Verdict]

    @property
    def good(self) -> int:
        return sum(x.is_good for x in self.verdicts)


def settings_to_try(
    schedules: dict[str, list[float]], boosts: list[float], guidances: list[float]
) -> list[dict[str, float]]:
    """Each as the values of its flags. With none given, the usual ones."""
    named = [{flag: value} for flag, own in schedules.items() for value in own]
    factors = named, [{"boost": x} for x in boosts], [{"guidance": x} for x in guidances]
    if not any(factors):
        return _USUAL
    return [a | b | c for a, b, c in itertools.product(*(x or [{}] for x in factors))]


@dataclass
class Trial:
    """`write` takes the prompts and keywords of `generate`."""

    write: Callable[..., list[Result]]
    prompts: Sequence[str | Messages]
    boosted: Sequence[list[str]]  # the texts of each prompt's rules
    checks: Sequence[Check]
    prefill: bool
    heads: Path | None
    has_rules: bool  # and not only a plain prefix

    def run(self, settings: Sequence[dict[str, float]]) -> dict[str, Outcome]:
        repeated = [*map(_repeated, self.prompts, self.boosted)]
        runs = {_PLAIN: (self.prompts, {"boost": 0}), _REPEATED: (repeated, {"boost": 0})}
        runs |= {_flags(x) or _DEFAULT: (self.prompts, self._keywords(x)) for x in settings}
        outcomes: dict[str, Outcome] = {}
        for number, (name, (prompts, keywords)) in enumerate(runs.items(), start=1):
            print(f"running {number} of {len(runs)}: {name}", file=sys.stderr)
            replies = [result.text for result in self.write(prompts, **keywords)]
            plain = outcomes[_PLAIN].replies if outcomes else replies
            verdicts = [
                rules.verdict(reply, self.checks, boosted, cells.last_question(prompt), known)
                for (prompt, boosted), reply, known in zip(
                    self._of(replies), replies, plain, strict=True
                )
            ]
            outcomes[name] = Outcome(replies, verdicts)
        return outcomes

    def show(self, outcomes: dict[str, Outcome]) -> None:
        table = Table(
            "setting", "holds and is sound", "95% interval", "holds", "is sound", box=None
        )
        for name, outcome in outcomes.items():
            found = rules.figures(outcome.verdicts)
            table.add_row(
                name,
                f"{found['checks_sound']:.0%} ({outcome.good} of {len(outcome.replies)})",
                " to ".join(f"{x:.0%}" for x in found["checks_sound_interval"]),
                *(f"{found[key]:.0%}" for key in ("checks", "sound")),
            )
        Console(markup=False, width=100).print(table)
        ours = [name for name in outcomes if name not in (_PLAIN, _REPEATED)]
        best = max(ours, key=lambda name: outcomes[name].good)
        self._show_examples({name: outcomes[name] for name in (_PLAIN, _REPEATED, best)}, best)
        print("\n" + self._advice(outcomes, best))

    def _show_examples(self, outcomes: dict[str, Outcome], best: str) -> None:
        """A reply that the best setting mends, and one that it does not."""
        pairs = [*enumerate(zip(outcomes[_PLAIN].verdicts, outcomes[best].verdicts, strict=True))]
        mended = [i for i, (before, after) in pairs if after.is_good and not before.is_good]
        broken = [i for i, (_, after) in pairs if not after.is_good]
        for number in mended[:1] + broken[:1] or [0]:
            prompt, _ = self._of(outcomes[best].replies)[number]
            print(f"\n> {_line(cells.last_question(prompt))}")
            for name, (replies, verdicts) in outcomes.items():
                text = f"{name} ({verdicts[number]}): {_line(replies[number])}"
                print(textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="    "))

    def _advice(self, outcomes: dict[str, Outcome], best: str) -> str:
        plain, repeated, ours = (outcomes[name] for name in (_PLAIN, _REPEATED, best))
        if plain.good == len(plain.replies):
            return "None of the settings helps: the checks already hold in every reply."
        lines = ["None of the settings helps here."]
        if ours.good > plain.good:
            flags = "--boost 1" if best == _DEFAULT else best
            fixed = ["--prefill"] * self.prefill + ["--heads", str(self.heads)] * bool(self.heads)
            lines = [f"Recommended: {shlex.join([*flags.split(), *fixed])}"]
            low, _ = rules.figures(ours.verdicts)["checks_sound_interval"]
            if low * len(ours.replies) <= plain.good:
                lines.append("Its lead could be chance; more chats would tell.")
        if repeated.good > max(ours.good, plain.good):
            lines.append("Repeating the rule after the question did better, and needs no steering.")
        return "\n".join(lines)

    def _of(self, replies: Sequence[str]) -> list[tuple[str | Messages, list[str]]]:
        """Each reply's prompt and rules."""
        rows = zip(self.prompts, self.boosted, strict=True)
        return [row for row in rows for _ in range(len(replies) // len(self.prompts))]

    def _keywords(self, setting: dict[str, float]) -> dict[str, Any]:
        keywords: dict[str, Any] = {x: setting[x] for x in ("boost", "guidance") if x in setting}
        floor, alpha, bias = (setting.get(x) for x in ("floor", "alpha", "bias"))
        flags = ScheduleFlags(floor, alpha, bias, None, self.prefill, self.heads)
        if flags.names_one or (self.prefill and not self.has_rules):
            return keywords | {"schedule": flags.schedules()[0]}
        return keywords | {"heads": self.heads}


def _repeated(prompt: str | Messages, boosted: list[str]) -> str | Messages:
    rule = " ".join(boosted)
    return (
        f"{prompt}\n\n{rule}" if isinstance(prompt, str) else rules.with_rule_repeated(prompt, rule)
    )


def _flags(setting: dict[str, float]) -> str:
    return " ".join(f"--{flag} {value:g}" for flag, value in setting.items())


def _line(text: str) -> str:
    """Its start and its end, which a rule may be about."""
    text, half = " ".join(text.split()), _EXAMPLE_WIDTH // 2
    return text if len(text) <= _EXAMPLE_WIDTH else f"{text[:half]} [...] {text[-half:]}"
