"""`lapa2 train summarizer`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from lapa2_ext.cli import flags, inputs
from lapa2_ext.records.columns import Columns
from lapa2_ext.records.outputs import require_folder

LBD_STEPS, STEPS, BATCH_SIZE, LEARNING_RATE = 500, 150, 8, 1e-3


def summarizer(
    data: Annotated[Path, Option(help="Articles with summaries, in JSON Lines, JSON, CSV or TSV.")],
    output: Annotated[Path, Option(help="The model's folder to write.")],
    model: Annotated[str, Option(help="A T5 or BART, by name or folder.")] = "google-t5/t5-small",
    article_column: flags.ArticleColumn = "article",
    summary_column: Annotated[
        str, Option(help="The input's column with the summaries.")
    ] = "summary",
    input_format: flags.Format = None,
    encoding: flags.Encoding = None,
    lbd_steps: Annotated[int, Option(min=0, help="Updates on the extracts.")] = LBD_STEPS,
    steps: Annotated[int, Option(min=1, help="Updates on the real pairs, after those.")] = STEPS,
    batch_size: Annotated[
        int, Option(min=1, max=flags.MOST_BATCH, help="Summaries in a step.")
    ] = BATCH_SIZE,
    learning_rate: flags.Rate = LEARNING_RATE,
    seed: flags.Seed = 0,
    resume: flags.Restart = True,
    overwrite: flags.Overwrite = False,
    device: flags.Device = "auto",
    mixed_precision: flags.Mixed = None,
) -> None:
    """Teach a summariser to write to a chosen length (LAAM)."""
    flags.require_rate(learning_rate)
    output = output.absolute()
    require_folder(output, overwrite, data, model)
    columns = Columns(
        {"article": article_column, "summary": summary_column}, aliases=inputs.ALIASES
    )
    texts = [
        (inputs.text_in(x, "article"), inputs.text_in(x, "summary"))
        for x in inputs.read(data, columns, input_format, encoding)
    ]
    inputs.require_extra("summarize", "syntok")

    from lapa2_ext.related.summarization import training
    from lapa2_ext.training.loop import Settings
    from lapa2_ext.training.run import TrainingRun

    run = TrainingRun(output, device, resume)
    pupil = inputs.load_summarizer(model, run.device, flags.DType.float32)
    pupil.is_biased = True
    settings = Settings(steps, batch_size, learning_rate, seed)
    training.train(run, pupil, texts, settings, lbd_steps, mixed_precision)
