"""`lapa2 summarize`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from lapa2_ext.cli import flags, inputs
from lapa2_ext.jobs import processes
from lapa2_ext.records.columns import Columns
from lapa2_ext.records.source import Record, blaming
from lapa2_ext.related.summarization.options import DEFAULT_LONG_INPUT, LongInput, checked_count


def summarize(
    model: Annotated[str, Option(help="From `lapa2 train summarizer`; with --exact, any.")],
    input_path: Annotated[
        Path, Option("--input", help="Records with an article, or one document as plain text.")
    ],
    length: Annotated[
        int | None, Option(min=1, help="In tokens, for rows without a length of their own.")
    ] = None,
    exact: Annotated[bool, Option("--exact", help="Force the length, even mid-sentence.")] = False,
    long_input: Annotated[
        LongInput | None,
        Option(help=f"For a document that exceeds the window.  [default: {DEFAULT_LONG_INPUT}]"),
    ] = None,
    beams: Annotated[
        int | None, Option(min=1, help="Beams to search with.  [default: the model's, or 1]")
    ] = None,
    article_column: flags.ArticleColumn = "article",
    input_format: flags.Format = None,
    encoding: flags.Encoding = None,
    output: flags.Output = None,
    overwrite: flags.Overwrite = False,
    resume: flags.Resume = False,
    batch_size: Annotated[int, Option(min=1, help="Documents at a time.")] = 16,
    device: flags.Device = "auto",
    dtype: flags.Precision = flags.DType.auto,
) -> None:
    """Summarise documents of any length in a chosen number of tokens."""
    inputs.require_output(output, overwrite, resume, input_path, model)
    columns = Columns({"article": article_column}, ("length",), inputs.ALIASES)
    records = inputs.read(input_path, columns, input_format, encoding, whole=True)
    for record in records:
        _with_length(record, length)
    inputs.require_extra("summarize", "syntok")

    from lapa2_ext.hf.quantize import precision_of
    from lapa2_ext.jobs.summaries import Summaries
    from lapa2_ext.related.summarization.engine import SummaryEngine

    with processes.joined(device) as own_device:
        summarizer = inputs.load_summarizer(model, own_device, dtype)
        engine = SummaryEngine(summarizer, exact, beams, long_input, batch_size)
        settings = {"exact": exact, "beams": engine.beams, "model": model}
        settings["dtype"] = precision_of(summarizer.model)
        resumed = output if resume else None
        run = Summaries(
            engine, lambda: (_with_length(x, length) for x in records), settings, resumed
        )
        run.check_with(summarizer.model)
        run.run(output, resume, batch_size)


def _with_length(record: Record, default: int | None) -> Record:
    inputs.text_in(record, "article")
    length = record.fields.get("length")
    if length is None or not str(length).strip():
        length = default
    elif whole := re.fullmatch(r"\s*(\d+)([.,]00?)?\s*", str(length)):  # such as "50.0"
        length = int(whole[1])
    with blaming(record.place):
        if length is None:
            raise ValueError("give --length, or a length in each row")
        return Record(record.fields | {"length": checked_count("length", length)}, record.place)
