"""The tables of `lapa2 compare` and `lapa2 evaluate`."""

import shlex
import statistics
import textwrap
from typing import Any

from rich.console import Console
from rich.table import Table

from lapa2_ext.evaluation import rules
from lapa2_ext.evaluation.shares import Run
from lapa2_ext.jobs.comparison import DEFAULT, PLAIN, REPEATED, Outcome

_EXAMPLE_WIDTH = 300
_COLUMNS = {
    "accuracy": "accuracy",
    "accuracy_last": "last 64",
    "perplexity_geometric": "perplexity",
    "repetition": "repeats",
    "echo": "echo",
}


def show_figures(figures: dict[str, Any]) -> None:
    table = Table("metric", "value", "95% interval", title=f"{figures['texts']} texts", box=None)

    def add(name: str, source: dict[str, Any], key: str) -> None:
        digits = 1 if key.startswith("perplexity") else 4 if key.startswith("dist") else 3
        interval = " to ".join(f"{x:.{digits}f}" for x in source[f"{key}_interval"] or ())
        table.add_row(name, f"{source[key]:.{digits}f}", interval)

    for key, value in figures.items():
        if f"{key}_interval" in figures:
            name = (
                key.replace("checks_sound", "checks, in a sound reply")
                .replace("_last", ", last 64 tokens")
                .replace("_geometric", ", geometric")
            )
            add(name.replace("_", " "), figures, key)
        elif key.endswith("_by_position"):
            for window in value:
                name = f"  tokens {window['start'] + 1}-{window['stop']} ({window['texts']} texts)"
                add(name, window, key.removesuffix("_by_position"))
    Console(markup=False).print(table)
    for key, value in figures.items():
        if isinstance(value, str):
            print(f"{key.replace('_', ' ')}: {value}")


def show_runs(runs: list[Run]) -> None:
    keys = [key for key in _COLUMNS if key in runs[0].figures]
    table = Table("setting", "share", *(_COLUMNS[key] for key in keys), show_lines=True)
    for run in runs:
        cells = []
        for key in keys:
            form = "{:.1f}".format if key.startswith("perplexity") else "{:.0%}".format
            interval = "-".join(map(form, run.figures[f"{key}_interval"] or ()))
            cells.append(f"{form(run.figures[key])}\n[dim]{interval}[/]")
        table.add_row(run.name, f"{statistics.mean(run.shares[-16:]):.1%}", *cells)
    table.caption = f"{runs[0].figures['texts']} texts each, with 95% intervals"
    Console().print(table)
    for run in runs:
        print("\n" + textwrap.fill(f"{run.name}, how the first text ends: ...{run.ending}", 100))


def show_outcomes(outcomes: dict[str, Outcome], fixed: list[str]) -> None:
    """`fixed` are the flags that every setting had."""
    table = Table("setting", "holds and is sound", "95% interval", "holds", "is sound", box=None)
    for name, outcome in outcomes.items():
        found = rules.figures(outcome.verdicts)
        table.add_row(
            name,
            f"{found['checks_sound']:.0%} ({outcome.good} of {len(outcome.replies)})",
            " to ".join(f"{x:.0%}" for x in found["checks_sound_interval"]),
            *(f"{found[key]:.0%}" for key in ("checks", "sound")),
        )
    Console(markup=False, width=100).print(table)
    ours = [name for name in outcomes if name not in (PLAIN, REPEATED)]
    best = max(ours, key=lambda name: outcomes[name].good)
    _show_examples({name: outcomes[name] for name in (PLAIN, REPEATED, best)}, best)
    print("\n" + _advice(outcomes, best, fixed))


def _show_examples(outcomes: dict[str, Outcome], best: str) -> None:
    """A reply that the best setting mends, and one that it does not."""
    pairs = [*enumerate(zip(outcomes[PLAIN].verdicts, outcomes[best].verdicts, strict=True))]
    mended = [i for i, (before, after) in pairs if after.is_good and not before.is_good]
    broken = [i for i, (_, after) in pairs if not after.is_good]
    for number in mended[:1] + broken[:1] or [0]:
        print(f"\n> {_line(outcomes[best].questions[number])}")
        for name, (_, replies, verdicts) in outcomes.items():
            text = f"{name} ({verdicts[number]}): {_line(replies[number])}"
            print(textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="    "))


def _advice(outcomes: dict[str, Outcome], best: str, fixed: list[str]) -> str:
    plain, repeated, ours = (outcomes[name] for name in (PLAIN, REPEATED, best))
    if plain.good == len(plain.replies):
        return "None of the settings helps: the checks already hold in every reply."
    lines = ["None of the settings helps here."]
    if ours.good > plain.good:
        flags = "--boost 1" if best == DEFAULT else best
        lines = [f"Recommended: {shlex.join([*flags.split(), *fixed])}"]
        low, _ = rules.figures(ours.verdicts)["checks_sound_interval"]
        if low * len(ours.replies) <= plain.good:
            lines.append("Its lead could be chance; more chats would tell.")
    if repeated.good > max(ours.good, plain.good):
        lines.append("Repeating the rule after the question did better, and needs no steering.")
    return "\n".join(lines)


def _line(text: str) -> str:
    """Its start and its end, which a rule may be about."""
    text, half = " ".join(text.split()), _EXAMPLE_WIDTH // 2
    return text if len(text) <= _EXAMPLE_WIDTH else f"{text[:half]} [...] {text[-half:]}"
