"""`lapa2 train prefix`."""

import json
import math
import sys
import warnings
from pathlib import Path
from typing import Annotated

from typer import Option

from lapa2_ext.cli.common import (
    DEFAULT_MODEL,
    DeviceOption,
    DType,
    DTypeOption,
    EncodingOption,
    FormatOption,
    OverwriteOption,
    TextColumnOption,
    load_model,
    read,
)
from lapa2_ext.cli.train_shared import (
    MOST_BATCH,
    RateOption,
    RestartOption,
    SeedOption,
    checkpoint_for,
    require_rate,
    start,
)
from lapa2_ext.records.columns import Columns
from lapa2_ext.records.outputs import require_writable
from lapa2_ext.records.source import Record

_MOST_LABELS = 64  # beyond, the column is hardly one of classes


def prefix(
    data: Annotated[Path, Option(help="Texts with labels, in JSON Lines, JSON, CSV or TSV.")],
    output: Annotated[Path, Option(help="The safetensors file to write.")],
    text_column: TextColumnOption = "text",
    label_column: Annotated[str, Option(help="The input's column with the labels.")] = "label",
    input_format: FormatOption = None,
    encoding: EncodingOption = None,
    model: Annotated[str, Option(help="A Hugging Face name or a folder.")] = DEFAULT_MODEL,
    contrastive: Annotated[
        bool, Option("--contrastive", help="Also teach each prefix to reject the others' texts.")
    ] = False,
    slots: Annotated[
        int | None,
        Option(min=1, max=10_000, help="A prefix's length.  [default: 20; contrastive, 10]"),
    ] = None,
    steps: Annotated[int, Option(min=1, help="Updates of the prefixes.")] = 120,
    batch_size: Annotated[int, Option(min=1, max=MOST_BATCH, help="Texts in a step.")] = 8,
    max_tokens: Annotated[int, Option(min=2, help="Learn from this much of each text.")] = 64,
    learning_rate: RateOption = 1e-3,
    seed: SeedOption = 0,
    resume: RestartOption = True,
    overwrite: OverwriteOption = False,
    device: DeviceOption = "auto",
    dtype: DTypeOption = DType.auto,
) -> None:
    """Learn one soft prefix for each label, with the model frozen."""
    require_rate(learning_rate)
    require_writable(output, overwrite, data, model)
    records = read(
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
    accelerator, device = start(device)

    import torch

    from lapa2_ext.hf import models, origins, support
    from lapa2_ext.hf.prefix_files import save_prefixes
    from lapa2_ext.training import loop
    from lapa2_ext.training.checkpoint import digest
    from lapa2_ext.training.passages import Example, telling_passages
    from lapa2_ext.training.prefix import PrefixLearner

    network, tokenizer = load_model(model, device, dtype)
    if 1 + slots + max_tokens > (window := models.context_length(network) or math.inf):
        raise ValueError(f"--slots and --max-tokens exceed the model's window of {window}")

    encoded = tokenizer([text for text, _ in pairs], add_special_tokens=False, verbose=False)
    support.require_known(network, (token for ids in encoded.input_ids for token in ids))
    examples = [
        Example(ids, labels.index(label))
        for ids, (_, label) in zip(encoded.input_ids, pairs, strict=True)
        if len(ids) > 1
    ]
    if missing := set(labels) - {labels[example.label] for example in examples}:
        raise ValueError(f"the label {min(missing)!r} has no text of two tokens or more")
    if short := len(pairs) - len(examples):
        warnings.warn(f"{short} texts of fewer than two tokens are left out", stacklevel=1)
    examples = telling_passages(examples, tokenizer, max_tokens)

    torch.manual_seed(seed)
    learner = PrefixLearner(network, tokenizer, labels, slots, contrastive)
    settings = loop.Settings(steps, batch_size, learning_rate, seed)
    run = {"slots": slots, "contrastive": contrastive, "max_tokens": max_tokens, **vars(settings)}
    run |= {"data": digest(pairs), "model": digest(origins.origin_of(network).weights)}
    checkpoint = checkpoint_for(accelerator, output, run, resume)
    loop.train(accelerator, learner, examples, settings, checkpoint)
    if accelerator.is_main_process:
        save_prefixes(output, learner.prefixes())
        checkpoint.path.unlink(missing_ok=True)
        print(f"wrote {output}, with the labels {', '.join(labels)}", file=sys.stderr)
    accelerator.end_training()


def _text_and_label(record: Record) -> tuple[str, str]:
    text, label = record.fields["text"], record.fields["label"]
    if not isinstance(text, str):
        raise ValueError(f"{record.place}: the text must be a string, not {text!r}")
    if not isinstance(label, str | int) or not str(label).strip():
        raise ValueError(
            f"{record.place}: the label must be a word or a whole number, not {label!r}"
        )
    return text, label.strip() if isinstance(label, str) else json.dumps(label)
