"""`lapa2 train xl`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from lapa2_ext.cli import flags, inputs
from lapa2_ext.records.outputs import require_folder


def xl(
    data: flags.Text,
    output: Annotated[Path, Option(help="The model's folder to write.")],
    text_column: flags.TextColumn = "text",
    input_format: flags.Format = None,
    encoding: flags.Encoding = None,
    layers: Annotated[int, Option(min=1, help="The number of layers.")] = 4,
    width: Annotated[int, Option(min=2, help="The size of a hidden state.")] = 128,
    heads: Annotated[int, Option(min=1, help="Attention heads in a layer.")] = 4,
    segment: Annotated[int, Option(min=1, help="Bytes in one pass.")] = 64,
    mem_len: Annotated[int, Option(min=0, help="Bytes of memory while training.")] = 128,
    steps: Annotated[int, Option(min=1, help="Updates.")] = 2000,
    batch_size: Annotated[
        int, Option(min=1, max=flags.MOST_BATCH, help="Runs of segments in a step.")
    ] = 8,
    learning_rate: flags.Rate = 4e-3,
    seed: flags.Seed = 0,
    resume: flags.Restart = True,
    overwrite: flags.Overwrite = False,
    device: flags.Device = "auto",
) -> None:
    """Train a byte-level Transformer-XL from scratch."""
    flags.require_rate(learning_rate)
    output = output.resolve()
    require_folder(output, overwrite, data)
    text = inputs.whole_text(data, text_column, input_format, encoding)

    from lapa2_ext.related.transformer_xl import scoring
    from lapa2_ext.related.transformer_xl.model import Shape
    from lapa2_ext.training.loop import Settings
    from lapa2_ext.training.run import TrainingRun

    run = TrainingRun(output, device, resume)
    # The clamped distance must be common in training, for it stands for all longer ones.
    shape = Shape(layers, width, heads, segment, clamp=max(mem_len, segment // 2, 1))
    scoring.train(run, shape, text, Settings(steps, batch_size, learning_rate, seed), mem_len)
