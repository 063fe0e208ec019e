"""`lapa2 train prefix`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from lapa2_ext.cli import flags, inputs
from lapa2_ext.records.columns import Columns
from lapa2_ext.records.outputs import require_writable
from lapa2_ext.records.source import Record

_MOST_LABELS = 64  # beyond, the column is hardly one of classes


def prefix(
    data: Annotated[Path, Option(help="Texts with labels, in JSON Lines, JSON, CSV or TSV.")],
    output: Annotated[Path, Option(help="The safetensors file to write.")],
    text_column: flags.TextColumn = "text",
    label_column: Annotated[str, Option(help="The input's column with the labels.")] = "label",
    input_format: flags.Format = None,
    encoding: flags.Encoding = None,
    model: Annotated[str, Option(help="A Hugging Face name or a folder.")] = flags.DEFAULT_MODEL,
    contrastive: Annotated[
        bool, Option("--contrastive", help="Also teach each prefix to reject the others' texts.")
    ] = False,
    slots: Annotated[
        int | None,
        Option(min=1, max=10_000, help="A prefix's length.  [default: 20; contrastive, 10]"),
    ] = None,
    steps: Annotated[int, Option(min=1, help="Updates of the prefixes.")] = 120,
    batch_size: Annotated[int, Option(min=1, max=flags.MOST_BATCH, help="Texts in a step.")] = 8,
    max_tokens: Annotated[int, Option(min=2, help="Learn from this much of each text.")] = 64,
    learning_rate: flags.Rate = 1e-3,
    seed: flags.Seed = 0,
    resume: flags.Restart = True,
    overwrite: flags.Overwrite = False,
    device: flags.Device = "auto",
    dtype: flags.Precision = flags.DType.auto,
) -> None:
    """Learn one soft prefix for each label, with the model frozen."""
    flags.require_rate(learning_rate)
    inputs.require_trainable(dtype)
    require_writable(output, overwrite, data, model)
    records = inputs.read(
        data, Columns({"text": text_column, "label": label_column}), input_format, encoding
    )
    pairs = [_text_and_label(record) for record in records]
    labels = sorted({label for _, label in pairs})
    if contrastive and len(labels) < 2:
        raise ValueError(
            f"--contrastive needs two labels or more, but {data} has only {labels[0]!r}"
        )
    if len(labels) > _MOST_LABELS:
        raise ValueError(f"{data} has {len(labels)} different labels; the limit is {_MOST_LABELS}")
    slots = slots or (10 if contrastive else 20)

    from lapa2_ext.training import prefix as training
    from lapa2_ext.training.loop import Settings
    from lapa2_ext.training.run import TrainingRun

    run = TrainingRun(output, device, resume)
    network, tokenizer = inputs.load_model(model, run.device, dtype)
    settings = Settings(steps, batch_size, learning_rate, seed)
    training.train(run, network, tokenizer, pairs, settings, slots, contrastive, max_tokens)


def _text_and_label(record: Record) -> tuple[str, str]:
    text, label = record.fields["text"], record.fields["label"]
    if not isinstance(text, str):
        raise ValueError(f"{record.place}: the text must be a string, not {text!r}")
    if not isinstance(label, str | int) or not str(label).strip():
        raise ValueError(
            f"{record.place}: the label must be a word or a whole number, not {label!r}"
        )
    return text, label.strip() if isinstance(label, str) else json.dumps(label)
