"""`lapa2 train xl`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from lapa2_ext.cli.common import (
    DeviceOption,
    EncodingOption,
    FormatOption,
    OverwriteOption,
    TextColumnOption,
    whole_text,
)
from lapa2_ext.cli.train_shared import (
    MOST_BATCH,
    RateOption,
    RestartOption,
    SeedOption,
    TextOption,
    checkpoint_for,
    require_rate,
    start,
)
from lapa2_ext.records.outputs import require_folder


def xl(
    data: TextOption,
    output: Annotated[Path, Option(help="The model's folder to write.")],
    text_column: TextColumnOption = "text",
    input_format: FormatOption = None,
    encoding: EncodingOption = None,
    layers: Annotated[int, Option(min=1, help="The number of layers.")] = 4,
    width: Annotated[int, Option(min=2, help="The size of a hidden state.")] = 128,
    heads: Annotated[int, Option(min=1, help="Attention heads in a layer.")] = 4,
    segment: Annotated[int, Option(min=1, help="Bytes in one pass.")] = 64,
    mem_len: Annotated[int, Option(min=0, help="Bytes of memory while training.")] = 128,
    steps: Annotated[int, Option(min=1, help="Updates.")] = 2000,
    batch_size: Annotated[
        int, Option(min=1, max=MOST_BATCH, help="Runs of segments in a step.")
    ] = 8,
    learning_rate: RateOption = 4e-3,
    seed: SeedOption = 0,
    resume: RestartOption = True,
    overwrite: OverwriteOption = False,
    device: DeviceOption = "auto",
) -> None:
    """Train a byte-level Transformer-XL from scratch."""
    require_rate(learning_rate)
    output = output.resolve()
    require_folder(output, overwrite, data)
    text = whole_text(data, text_column, input_format, encoding)
    accelerator, device = start(device)

    import torch

    from lapa2_ext.engine.memory import require_memory
    from lapa2_ext.hf.loading import choose_device
    from lapa2_ext.training import loop
    from lapa2_ext.training.checkpoint import digest
    from lapa2_ext.transformer_xl.model import Shape, TransformerXL
    from lapa2_ext.transformer_xl.scoring import ByteLearner

    torch.manual_seed(seed)
    # The clamped distance must be common in training, for it stands for all longer ones.
    shape = Shape(layers, width, heads, segment, clamp=max(mem_len, segment // 2, 1))
    if choose_device(device).type == "cpu":
        size = shape.training_bytes(batch_size, mem_len, len(text))
        require_memory(size, "training with these --layers, --width, --segment and --batch-size")
    learner = ByteLearner(TransformerXL(shape).to(choose_device(device)), mem_len)
    settings = loop.Settings(steps, batch_size, learning_rate, seed)
    run = {**vars(settings), "mem_len": mem_len}
    checkpoint = checkpoint_for(
        accelerator, output, run | vars(shape) | {"data": digest(text)}, resume
    )
    loop.train(accelerator, learner, learner.examples(text.encode()), settings, checkpoint)
    if accelerator.is_main_process:
        learner.model.save(output, **run)
        checkpoint.path.unlink(missing_ok=True)
        print(f"wrote {output}", file=sys.stderr)
    accelerator.end_training()
