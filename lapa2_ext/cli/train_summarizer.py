"""`lapa2 train summarizer`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from lapa2_ext.cli.common import (
    ALIASES,
    ArticleColumnOption,
    DeviceOption,
    DType,
    EncodingOption,
    FormatOption,
    OverwriteOption,
    load_summarizer,
    read,
    require_extra,
    text_in,
)
from lapa2_ext.cli.train_shared import (
    MOST_BATCH,
    MixedOption,
    RateOption,
    RestartOption,
    SeedOption,
    require_rate,
    start,
)
from lapa2_ext.records.columns import Columns
from lapa2_ext.records.outputs import require_folder

LBD_STEPS, STEPS, BATCH_SIZE, LEARNING_RATE = 500, 150, 8, 1e-3


def summarizer(
    data: Annotated[Path, Option(help="Articles with summaries, in JSON Lines, JSON, CSV or TSV.")],
    output: Annotated[Path, Option(help="The model's folder to write.")],
    model: Annotated[str, Option(help="A T5 or BART, by name or folder.")] = "google-t5/t5-small",
    article_column: ArticleColumnOption = "article",
    summary_column: Annotated[
        str, Option(help="The input's column with the summaries.")
    ] = "summary",
    input_format: FormatOption = None,
    encoding: EncodingOption = None,
    lbd_steps: Annotated[int, Option(min=0, help="Updates on the extracts.")] = LBD_STEPS,
    steps: Annotated[int, Option(min=1, help="Updates on the real pairs, after those.")] = STEPS,
    batch_size: Annotated[
        int, Option(min=1, max=MOST_BATCH, help="Summaries in a step.")
    ] = BATCH_SIZE,
    learning_rate: RateOption = LEARNING_RATE,
    seed: SeedOption = 0,
    resume: RestartOption = True,
    overwrite: OverwriteOption = False,
    device: DeviceOption = "auto",
    mixed_precision: MixedOption = None,
) -> None:
    """Teach a summariser to write to a chosen length (LAAM)."""
    require_rate(learning_rate)
    output = output.absolute()
    require_folder(output, overwrite, data, model)
    columns = Columns({"article": article_column, "summary": summary_column}, aliases=ALIASES)
    texts = [
        (text_in(x, "article"), text_in(x, "summary"))
        for x in read(data, columns, input_format, encoding)
    ]
    require_extra("summarize", "syntok")
    accelerator, device = start(device)

    from lapa2_ext.summarization import training
    from lapa2_ext.training.loop import Settings

    pupil = load_summarizer(model, device, DType.float32)
    pupil.is_biased = True
    for path in () if resume else training.checkpoints(output):
        path.unlink(missing_ok=True)
    accelerator.wait_for_everyone()
    settings = Settings(steps, batch_size, learning_rate, seed)
    training.train(accelerator, pupil, texts, settings, lbd_steps, mixed_precision, output)
    if accelerator.is_main_process:
        print(f"wrote {output}", file=sys.stderr)
    accelerator.end_training()
