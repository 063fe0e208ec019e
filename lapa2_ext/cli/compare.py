"""`lapa2 compare`."""

import statistics
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from lapa2_ext.cli import common
from lapa2_ext.cli.evaluate import JudgeOption, LabelsOption, TargetOption, split_labels
from lapa2_ext.records.writer import require_writable

if TYPE_CHECKING:
    from lapa2_ext.control.schedules import Schedule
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
    prefix: Annotated[str | None, Option(help="Goes before the prompt, and is boosted.")] = None,
    system: Annotated[str | None, Option(help="A system message to boost.")] = None,
    floor: Annotated[list[float] | None, Option(help="A share floor to try. Repeatable.")] = None,
    alpha: Annotated[list[float] | None, Option(help="An alpha to try. Repeatable.")] = None,
    bias: Annotated[list[float] | None, Option(help="A constant to try. Repeatable.")] = None,
    judge: JudgeOption = None,
    target: TargetOption = None,
    labels: LabelsOption = None,
    output: Annotated[Path, Option(help="The figure: .png, .svg or .pdf.")] = Path("compare.png"),
    overwrite: common.OverwriteOption = False,
    model: common.ModelOption = None,
    samples: Annotated[
        int | None, Option(min=1, help="Texts for each prompt.  [default: as many as make 16]")
    ] = None,
    max_new_tokens: Annotated[int, Option(min=2, help="Every text gets this many.")] = 256,
    seed: Annotated[int, Option(min=0, max=2**63 - 1)] = 0,
    batch_size: Annotated[int | None, Option(min=1, help="Prompts at a time.")] = None,
    device: common.DeviceOption = "auto",
    dtype: common.DTypeOption = common.DType.auto,
) -> None:
    """Try a prefix without the bias and under several settings, in a table and a figure.

    With no setting given, it tries alpha 0.5, alpha 1 and the default.
    """
    if (prefix is None) == (system is None):
        raise ValueError("give either --prefix or --system")
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--output is the figure, so it must end in .png, .svg or .pdf: {output}")
    records = common.prompt_records(prompt, input_path, prompt_column, input_format)
    prompts = [record.fields["prompt"] for record in records]
    require_writable(output, overwrite)
    common.require_extra("evaluate", "scipy")
    common.require_extra("evaluate", "matplotlib")

    from lapa2_ext import evaluate, generate
    from lapa2_ext.control.schedules import LengthAware
    from lapa2_ext.evaluation.comparison import Run, draw
    from lapa2_ext.evaluation.shares import Watched
    from lapa2_ext.hf import models

    settings = _settings(floor or [], alpha or [], bias or [])
    name = model or (common.DEFAULT_MODEL if system is None else common.DEFAULT_CHAT_MODEL)
    network, tokenizer = common.load_model(name, device, dtype)
    judged = ["accuracy"] if judge or target else []
    judging: dict[str, Any] = {"judge": judge, "target": target, "labels": split_labels(labels)}
    judging |= {"prefix": prefix or system, "device": device}
    if judged:
        evaluate(["A judge that cannot work fails here."], metrics=judged, **judging)

    runs, endings = [], {}
    for number, (setting, schedule) in enumerate(settings.items(), start=1):
        print(f"running {number} of {len(settings)}: {setting}", file=sys.stderr)
        watched = Watched(schedule, models.context_length(network) or 2**20, network.device)
        results = generate(
            network,
            tokenizer,
            prompts,
            prefix=prefix,
            system=system,
            schedule=watched,
            seed=seed,
            batch_size=batch_size,
            do_sample=True,
            num_return_sequences=samples or -(-_TEXTS // len(prompts)),
            min_new_tokens=max_new_tokens,
            max_new_tokens=max_new_tokens,
        )
        texts = [{**vars(result), "system": system, "model": name} for result in results]
        figures = evaluate(texts, metrics=[*judged, "perplexity", "repetition", "echo"], **judging)
        own_alpha = schedule.alpha if isinstance(schedule, LengthAware) else None
        runs.append(Run(setting, own_alpha, *watched.curve(), figures))
        endings[setting] = results[0].text[-240:]

    _show(runs)
    for setting, ending in endings.items():
        print("\n" + textwrap.fill(f"{setting}, how the first text ends: ...{ending}", 100))
    shown = textwrap.shorten(prefix or system or "", 80)
    draw(runs, f'"{shown}" on {name}, {len(results)} texts for each setting', output)
    print(f"\nwrote {output}")


def _settings(
    floors: list[float], alphas: list[float], biases: list[float]
) -> "dict[str, Schedule]":
    from lapa2_ext.control.schedules import Constant, HeadFloor, LengthAware, ShareFloor

    given = bool(floors or alphas or biases)
    return {
        "no bias": LengthAware(0),
        **{f"alpha {x:g}": LengthAware(x) for x in (alphas if given else [0.5, 1]) if x},
        **{f"bias {x:g}": Constant(x) for x in biases},
        **{f"floor {x:g}": ShareFloor(x) for x in floors},
        **({} if given else {"default": HeadFloor()}),
    }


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
