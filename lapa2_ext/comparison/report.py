"""What `compare` found: as data, as tables and in files."""

import dataclasses
import json
import os
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.table import Table

from lapa2_ext import settings_file
from lapa2_ext.comparison.advice import advice_on, best_of, checks_of
from lapa2_ext.comparison.runs import PLAIN, REPEATED, Run
from lapa2_ext.control.messages import last_question, systems_of, with_texts
from lapa2_ext.evaluation.printing import excerpt, paragraph, rendered
from lapa2_ext.records.outputs import FIGURES, SavedAs, write_whole
from lapa2_ext.records.results import layout_for

FORMAT_VERSION = 1
REPLIES = (".jsonl", ".csv", ".tsv")
SAVED_AS = SavedAs("a comparison", (*FIGURES, *REPLIES, ".json", ".toml"))

_COLUMNS_A_TABLE = 6
_METRICS = {
    "accuracy": "accuracy",
    "accuracy_last": "last 64",
    "perplexity_geometric": "perplexity",
    "repetition": "repeats",
    "echo": "echo",
}


@dataclass(frozen=True, repr=False)
class Comparison:
    """It prints as tables, with examples and advice."""

    runs: dict[str, Run]  # by the setting's name, after the baselines
    has_drifted: bool = False
    flags: Mapping[str, str] = field(default_factory=dict)  # that select each setting
    title: str = ""  # of the figure
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # each one's keywords
    shared: Mapping[str, Any] = field(default_factory=dict)  # those of all
    model: str = ""

    @property
    def checks(self) -> list[str]:
        return checks_of(self.runs[PLAIN])

    @property
    def best(self) -> str | None:
        """The setting with the most sound replies that pass, if it beats no steering."""
        best = best_of(self.runs)
        return best if self.checks and self.runs[best].good > self.runs[PLAIN].good else None

    @property
    def best_settings(self) -> dict[str, Any] | None:
        """The keywords of `generate` that gave the best replies, which have `boost` 0 if no setting
        beats no steering. None without checks."""
        if not self.checks:
            return None
        keywords = {**self.shared, **self.settings[self.best or PLAIN]}
        unused = ("num_return_sequences", "batch_size", *(() if self.best else ("guidance",)))
        return {x: y for x, y in keywords.items() if y is not None and x not in unused}

    def __repr__(self) -> str:
        return "\n\n".join(self._by_checks() if self.checks else self._by_shares())

    def save(self, path: str | os.PathLike[str]) -> None:
        """The figure (.png, .svg or .pdf), the replies (.jsonl, .csv or .tsv), all the data
        (.json), or the best settings (.toml)."""
        suffix = SAVED_AS.suffix_of(path := Path(path))
        if suffix in FIGURES:
            from lapa2_ext.comparison import figures

            (figures.draw_checks if self.checks else figures.draw_shares)(self, path)
        elif suffix == ".toml":
            self._save_settings(path)
        elif suffix in REPLIES:
            lines = [*self._lines()]
            layout = layout_for(path, [*lines[0]])
            write_whole(path, layout.header + b"".join(map(layout.encode, lines)))
        else:
            runs = {
                name: dataclasses.asdict(run) | {"curve": run.curve and run.curve._asdict()}
                for name, run in self.runs.items()
            }
            data = {"format_version": FORMAT_VERSION, "drift": self.has_drifted, "runs": runs}
            write_whole(path, f"{json.dumps(data, default=str)}\n".encode())

    def _save_settings(self, path: Path) -> None:
        """With the model, and with the chats' system message if they all have the same one."""
        if (best := self.best_settings) is None:
            raise ValueError("without checks no setting wins, so there is no .toml to write")
        first, *others = (systems_of(reply.prompt) for reply in self.runs[PLAIN].replies)
        if (
            len(first) == 1
            and all(x == first for x in others)
            and not best.keys() & {"prefix", "method"}
        ):
            best["system"] = first[0]
        model = {"model": self.model} if self.model else {}
        comment = f"The best setting of a comparison: {self.best or PLAIN}."
        if "require" not in best:
            checks = json.dumps(self.checks, ensure_ascii=False)
            comment += f"\nTo enforce its checks too, add:\nrequire = {checks}"
        settings_file.write(path, model | settings_file.as_data(best), comment)

    def _lines(self) -> Iterator[dict[str, Any]]:
        checks = self.checks
        for name, run in self.runs.items():
            for reply in run.replies:
                line: dict[str, Any] = {"setting": name, "prompt": last_question(reply.prompt)}
                line["text"] = reply.text
                if checks:
                    line["fault"] = reply.fault
                    line |= {f"holds {check}": reply.checks.get(check) for check in checks}
                messages = None if isinstance(reply.prompt, str) else with_texts(reply.prompt)
                yield line | {"messages": messages, "format_version": FORMAT_VERSION}

    def _by_checks(self) -> Iterator[str]:
        runs = self.runs.values()
        intervals = (run.figures["checks_sound_interval"] for run in runs)
        columns = [
            (
                "all hold, and sound",
                [f"{x.good / len(x.replies):.0%} ({x.good}/{len(x.replies)})" for x in runs],
            ),
            ("95% interval", [f"{low:.0%} to {high:.0%}" for low, high in intervals]),
            ("sound", [f"{sum(not y.fault for y in x.replies)}/{len(x.replies)}" for x in runs]),
            *((x, ["{}/{}".format(*run.passed(x)) for run in runs]) for x in self.checks),
        ]
        for first in range(0, len(columns), _COLUMNS_A_TABLE):
            names, cells = zip(*columns[first : first + _COLUMNS_A_TABLE], strict=True)
            table = Table("setting", box=None, padding=(0, 1))
            for name in names:
                table.add_column(excerpt(name, 60), overflow="fold", justify="right")
            for row in zip(self.runs, *cells, strict=True):
                table.add_row(*row)
            yield rendered(table)
        best = best_of(self.runs)
        yield from self._examples(best)
        advice = advice_on(self.runs, self.has_drifted, self.flags.get(best, best))
        yield "\n".join(advice)

    def _examples(self, best: str) -> Iterator[str]:
        """A reply that the best setting mends, and one that it does not."""
        before, after = ([x.verdict.is_good for x in self.runs[y].replies] for y in (PLAIN, best))
        mended = [i for i, is_good in enumerate(after) if is_good and not before[i]]
        broken = [i for i, is_good in enumerate(after) if not is_good]
        for number in mended[:1] + broken[:1] or [0]:
            lines = [f"> {excerpt(last_question(self.runs[best].replies[number].prompt))}"]
            for name in (PLAIN, REPEATED, best):
                reply = self.runs[name].replies[number]
                lines.append(paragraph(f"{name} ({reply.verdict}): {excerpt(reply.text)}", "  "))
            yield "\n".join(lines)

    def _by_shares(self) -> Iterator[str]:
        plain = self.runs[PLAIN]
        keys = [key for key in _METRICS if key in plain.figures]
        table = Table("setting", "share", *map(_METRICS.__getitem__, keys), show_lines=True)
        for name, run in self.runs.items():
            assert run.curve is not None
            cells = [f"{statistics.mean(run.curve.shares[-16:]):.1%}"]
            for key in keys:
                form = "{:.1f}".format if key.startswith("perplexity") else "{:.0%}".format
                interval = "-".join(map(form, run.figures[f"{key}_interval"] or ()))
                cells.append(f"{form(run.figures[key])}\n{interval}")
            table.add_row(name, *cells)
        table.caption = f"{len(plain.replies)} texts each" + ", with 95% intervals" * bool(keys)
        yield rendered(table)
        for name, run in self.runs.items():
            ending = excerpt(run.replies[0].text[-240:])
            yield paragraph(f"{name}, how the first text ends: ...{ending}")
