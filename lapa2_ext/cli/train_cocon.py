"""`lapa2 train cocon`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from lapa2_ext.cli import flags, inputs
from lapa2_ext.records.outputs import require_writable


def cocon(
    data: flags.Text,
    output: Annotated[Path, Option(help="The safetensors file to write.")],
    model: Annotated[str, Option(help="A Hugging Face name or a folder.")] = flags.DEFAULT_MODEL,
    text_column: flags.TextColumn = "text",
    input_format: flags.Format = None,
    encoding: flags.Encoding = None,
    layer: Annotated[
        int | None, Option(min=1, help="Layers below the block.  [default: a third]")
    ] = None,
    steps: Annotated[int, Option(min=1, help="Updates. The last tenth use all four losses.")] = 300,
    batch_size: Annotated[
        int, Option(min=1, max=flags.MOST_BATCH, help="Samples of 30 tokens in a step.")
    ] = 8,
    learning_rate: flags.Rate = 5e-4,
    seed: flags.Seed = 0,
    resume: flags.Restart = True,
    overwrite: flags.Overwrite = False,
    device: flags.Device = "auto",
    mixed_precision: flags.Mixed = None,
) -> None:
    """Learn a block that steers a frozen model with any text (CoCon)."""
    flags.require_rate(learning_rate)
    require_writable(output, overwrite, data, model)
    text = inputs.whole_text(data, text_column, input_format, encoding)

    from lapa2_ext.related.cocon import learner
    from lapa2_ext.training.loop import Settings
    from lapa2_ext.training.run import TrainingRun

    run = TrainingRun(output, device, resume)
    dtype = inputs.training_dtype(run.device, mixed_precision)
    network, tokenizer = inputs.load_model(model, run.device, dtype)
    settings = Settings(steps, batch_size, learning_rate, seed)
    learner.train(run, network, tokenizer, text, settings, layer)
