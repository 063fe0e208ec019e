"""`lapa2 compare`."""

import functools
import statistics
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from lapa2_ext.cli import common
from lapa2_ext.cli.evaluate import (
    CheckOption,
    JudgeOption,
    LabelsOption,
    TargetOption,
    split_labels,
)
from lapa2_ext.cli.steering_options import HeadsOption, PrefillOption, SpanOption
from lapa2_ext.control import values
from lapa2_ext.control.messages import Messages
from lapa2_ext.records.outputs import require_writable
from lapa2_ext.records.source import Record, blaming

if TYPE_CHECKING:
    from lapa2_ext.control.schedules import Schedule
    from lapa2_ext.control.spans import Span
    from lapa2_ext.evaluation.comparison import Run

_TEXTS = 16
_COLUMNS = {
    "accuracy": "accuracy",
    "accuracy_last": "last 64",
    "perplexity_geometric": "perplexity",
    "repetition": "repeats",
    "echo": "echo",
}


def compare(
    prompt: common.PromptOption = None,
    input_path: common.InputOption = None,
    prompt_column: common.PromptColumnOption = "prompt",
    input_format: common.FormatOption = None,
    encoding: common.EncodingOption = None,
    prefix: Annotated[str | None, Option(help="Goes before the prompt, and is boosted.")] = None,
    system: Annotated[str | None, Option(help="A system message to boost.")] = None,
    span: SpanOption = None,
    check: CheckOption = None,
    boost: Annotated[
        list[float] | None, Option(metavar="X", help="A boost to try on each setting. Repeatable.")
    ] = None,
    guidance: Annotated[
        list[float] | None, Option(metavar="X", help="A guidance to try, with --check. Repeatable.")
    ] = None,
    heads: HeadsOption = None,
    prefill: PrefillOption = False,
    floor: Annotated[
        list[float] | None,
        Option(metavar="X", help="A share floor to try, usually 0.1 to 0.3. Repeatable."),
    ] = None,
    alpha: Annotated[
        list[float] | None,
        Option(metavar="X", help="An alpha to try, usually 0.25 to 1. Repeatable."),
    ] = None,
    bias: Annotated[
        list[float] | None,
        Option(metavar="X", help="A constant bias to try, usually 0.5 to 2. Repeatable."),
    ] = None,
    judge: JudgeOption = None,
    target: TargetOption = None,
    labels: LabelsOption = None,
    output: Annotated[
        Path | None,
        Option(help="The figure: .png, .svg or .pdf.  [default: compare.png, unless --check]"),
    ] = None,
    overwrite: common.OverwriteOption = False,
    model: common.ModelOption = None,
    samples: Annotated[
        int | None,
        Option(min=1, help="Texts for each prompt.  [default: 16 in all; with --check, 1, greedy]"),
    ] = None,
    max_new_tokens: Annotated[
        int, Option(min=2, help="Every text gets this many; with --check, at most.")
    ] = 256,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="The same for every setting.")] = 0,
    batch_size: Annotated[int | None, Option(min=1, help="Prompts at a time.")] = None,
    device: common.DeviceOption = "auto",
    dtype: common.DTypeOption = common.DType.auto,
) -> None:
    """Try your prefix or chats without steering and under several settings.

    With --check, it counts the sound replies that pass, tries repeating the rule too, and
    recommends a setting. Without, it draws the prefix's share of the attention as the text grows.
    """
    from lapa2_ext.evaluation.checks import checks_from

    checks, output = checks_from(check), output or (None if check else Path("compare.png"))
    if check and (judge or target or labels):
        raise ValueError("give either --check or a judge's --judge, --target and --labels")
    if guidance and not check:
        raise ValueError("--guidance needs --check: it changes no share of the attention")
    if heads and (floor or alpha or bias):
        raise ValueError(
            "--heads brings a schedule of its own, so give no --floor, --alpha or --bias"
        )
    if prefix is not None and system is not None:
        raise ValueError("give either --prefix or --system")
    if output and output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--output is the figure, so it must end in .png, .svg or .pdf: {output}")
    records = common.prompt_records(prompt, input_path, prompt_column, input_format, encoding)
    common.require_extra("evaluate", "scipy")
    if output:
        require_writable(output, overwrite, input_path, model, heads)
        common.require_extra("evaluate", "matplotlib")

    from lapa2_ext import evaluate, generate
    from lapa2_ext.control.schedules import LengthAware
    from lapa2_ext.evaluation.comparison import Run, draw, draw_checks
    from lapa2_ext.evaluation.shares import Watched
    from lapa2_ext.hf import models
    from lapa2_ext.jobs.schedule_flags import ScheduleFlags

    rows = [_row(record, prefix, system, span) for record in records]
    prompts, systems, spans, boosted = map(list, zip(*rows, strict=True))
    is_chat = system is not None or not all(isinstance(x, str) for x in prompts)
    has_rules = is_chat or any(spans) or heads is not None
    given = {"floor": floor or [], "alpha": alpha or [], "bias": bias or []}
    default = ScheduleFlags(prefill=prefill, heads=heads).schedules()[has_rules]
    settings = _settings(given, boost or [], prefill, default)
    guidance = [values.not_negative("--guidance", x) for x in guidance or ()]
    name = model or (common.DEFAULT_CHAT_MODEL if is_chat else common.DEFAULT_MODEL)
    network, tokenizer = common.load_model(name, device, dtype)
    shared: dict[str, Any] = {"prefix": prefix, "system": systems, "seed": seed}
    shared |= {"spans": None if all(x is None for x in spans) else spans}
    shared |= {"batch_size": batch_size, "max_new_tokens": max_new_tokens}
    write: Callable[..., Any] = functools.partial(generate, network, tokenizer, **shared)

    if checks:
        from lapa2_ext.jobs.trial import Trial, settings_to_try

        write = functools.partial(write, do_sample=bool(samples), num_return_sequences=samples or 1)
        trial = Trial(write, prompts, boosted, checks, prefill, heads, has_rules)
        outcomes = trial.run(settings_to_try(given, boost or [], guidance))
        trial.show(outcomes)
        if output:
            draw_checks({name: x.verdicts for name, x in outcomes.items()}, output)
        return

    assert output is not None
    judged = ["accuracy"] if judge or target else []
    judging: dict[str, Any] = {"judge": judge, "target": target, "labels": split_labels(labels)}
    judging |= {"device": device}
    if judged:
        evaluate(
            ["A judge that cannot work fails here."],
            metrics=judged,
            prefix=boosted[0][0],
            **judging,
        )

    runs, endings, longest = [], {}, min(models.context_length(network) or 2**20, 2**24)
    for number, (setting, (schedule, factor)) in enumerate(settings.items(), start=1):
        print(f"running {number} of {len(settings)}: {setting}", file=sys.stderr)
        watched = Watched(schedule, longest, network.device)
        results = write(
            prompts,
            boost=factor,
            schedule=watched,
            heads=heads if schedule._takes_heads else None,
            do_sample=True,
            num_return_sequences=samples or -(-_TEXTS // len(prompts)),
            min_new_tokens=max_new_tokens,
        )
        own = (row for row in zip(systems, boosted, strict=True) for _ in results[:: len(rows)])
        texts = [
            {**vars(result), "system": own_system, "prefix": own_texts, "model": name}
            for result, (own_system, own_texts) in zip(results, own, strict=True)
        ]
        figures = evaluate(texts, metrics=[*judged, "perplexity", "repetition", "echo"], **judging)
        own_alpha = schedule.alpha * factor if isinstance(schedule, LengthAware) else None
        runs.append(Run(setting, own_alpha, *watched.curve(), figures))
        endings[setting] = results[0].text[-240:]

    _show(runs)
    for setting, ending in endings.items():
        print("\n" + textwrap.fill(f"{setting}, how the first text ends: ...{ending}", 100))
    shown = textwrap.shorten(" | ".join(boosted[0]), 80)
    draw(runs, f'"{shown}" on {name}, {len(results)} texts for each setting', output)
    print(f"\nwrote {output}")


def _row(
    record: Record, prefix: str | None, system: str | None, span: list[str] | None
) -> "tuple[str | Messages, str | None, tuple[Span, ...] | None, list[str]]":
    """Its prompt, the system message that it lacks, its spans, and the texts that are boosted."""
    from lapa2_ext.jobs import cells

    with blaming(record.place):
        prompt, spans = cells.prompt_of(record), cells.spans_of(record, span)
        own = cells.systems_of(prompt)[:1]
        boosted = own or [x for x in (prefix, system) if x is not None]
        if spans is not None:
            messages = [{"content": x} for x in (system or prefix,) if x and not own]
            messages += [{"content": prompt}] if isinstance(prompt, str) else prompt
            boosted = [x.text or _words(messages, x.message or 0) for x in spans]
        if not boosted:
            raise ValueError("give either --prefix or --system, or --span, or chats with a system")
    return prompt, None if own else system, spans, boosted


def _words(messages: Messages, number: int) -> str:
    """A number that is out of range is refused when the span is located."""
    return "".join(str(x.get("content") or "") for x in messages[number:][:1])


def _settings(
    flags: dict[str, list[float]],
    boosts: list[float],
    prefill: bool,
    default: "Schedule",
) -> "dict[str, tuple[Schedule, float]]":
    """Each schedule under each boost."""
    from lapa2_ext.control.schedules import Constant, LengthAware, ShareFloor

    floors, alphas, biases = flags["floor"], flags["alpha"], flags["bias"]
    given = bool(floors or alphas or biases)
    alphas = alphas if given or boosts else [0.5, 1]
    schedules = {
        **{f"alpha {x:g}": LengthAware(x, prefill=prefill) for x in alphas if x},
        **{f"bias {x:g}": Constant(x, prefill=prefill) for x in biases},
        **{f"floor {x:g}": ShareFloor(x, prefill=prefill) for x in floors},
        **({} if given else {"default": default}),
    }
    settings: dict[str, tuple[Schedule, float]] = {"no bias": (LengthAware(0, prefill=prefill), 1)}
    for name, schedule in schedules.items():
        for boost in filter(None, (values.number("--boost", x) for x in boosts or [1])):
            settings[f"{name}, boost {boost:g}" if boosts else name] = schedule, boost
    return settings


def _show(runs: "list[Run]") -> None:
    from rich.console import Console
    from rich.table import Table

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
