"""`lapa2 evaluate`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from lapa2_ext.cli import flags, inputs


def evaluate(
    file: Annotated[Path, Argument(help="Results of `lapa2`, or any records with a 'text'.")],
    text_column: flags.TextColumn = "text",
    input_format: flags.Format = None,
    encoding: flags.Encoding = None,
    metrics: Annotated[
        list[str] | None,
        Option(
            metavar="TEXT",
            help="Any of accuracy, toxicity, perplexity, dist, repetition, echo, relevance, "
            "rouge and length, with commas between.  [default: those that suit the file]",
        ),
    ] = None,
    check: flags.Check = None,
    judge: flags.Judge = None,
    target: flags.Target = None,
    labels: flags.Labels = None,
    prefix: Annotated[str | None, Option(help="For echoes, if the file has no prefix.")] = None,
    tokenizer: Annotated[
        str | None,
        Option(help="Counts tokens.  [default: roberta-base; for length, the texts' model]"),
    ] = None,
    perplexity_model: Annotated[
        str | None, Option(help="Measures perplexity.  [default: gpt2; for its own texts, SmolLM2]")
    ] = None,
    embedder: Annotated[
        str | None, Option(help="Measures relevance.  [default: all-MiniLM-L6-v2]")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    device: flags.Device = "auto",
) -> None:
    """Measure how well texts follow their prefix, and what that cost them."""
    inputs.require_extra("evaluate", "scipy")
    inputs.quieten_loading()
    from lapa2_ext.evaluation.evaluate import evaluate as measure
    from lapa2_ext.evaluation.texts import read_file

    figures = measure(
        read_file(file, text_column, input_format, encoding),
        metrics=metrics,
        checks=check or (),
        judge=judge,
        target=target,
        labels=flags.split_labels(labels),
        prefix=prefix,
        tokenizer=tokenizer,
        perplexity_model=perplexity_model,
        embedder=embedder,
        device=device,
    )
    if as_json:
        print(json.dumps(figures, indent=2))
        return
    print(_table_of(figures))
    for key, value in figures.items():
        if isinstance(value, str):
            print(f"{key.replace('_', ' ')}: {value}")


def _table_of(figures: dict[str, Any]) -> str:
    from rich.table import Table

    from lapa2_ext.evaluation.printing import rendered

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
    return rendered(table)
