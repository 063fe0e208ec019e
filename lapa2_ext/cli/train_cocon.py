"""`lapa2 train cocon`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from lapa2_ext.cli.common import (
    DEFAULT_MODEL,
    DeviceOption,
    DType,
    EncodingOption,
    FormatOption,
    OverwriteOption,
    TextColumnOption,
    load_model,
    whole_text,
)
from lapa2_ext.cli.train_shared import (
    MOST_BATCH,
    MixedOption,
    RateOption,
    RestartOption,
    SeedOption,
    TextOption,
    checkpoint_for,
    require_rate,
    start,
)
from lapa2_ext.records.outputs import require_writable

_CALIBRATION_SAMPLES = 256


def cocon(
    data: TextOption,
    output: Annotated[Path, Option(help="The safetensors file to write.")],
    model: Annotated[str, Option(help="A Hugging Face name or a folder.")] = DEFAULT_MODEL,
    text_column: TextColumnOption = "text",
    input_format: FormatOption = None,
    encoding: EncodingOption = None,
    layer: Annotated[
        int | None, Option(min=1, help="Layers below the block.  [default: a third]")
    ] = None,
    steps: Annotated[int, Option(min=1, help="Updates. The last tenth use all four losses.")] = 300,
    batch_size: Annotated[
        int, Option(min=1, max=MOST_BATCH, help="Samples of 30 tokens in a step.")
    ] = 8,
    learning_rate: RateOption = 5e-4,
    seed: SeedOption = 0,
    resume: RestartOption = True,
    overwrite: OverwriteOption = False,
    device: DeviceOption = "auto",
    mixed_precision: MixedOption = None,
) -> None:
    """Learn a block that steers a frozen model with any text (CoCon)."""
    require_rate(learning_rate)
    require_writable(output, overwrite, data, model)
    text = whole_text(data, text_column, input_format, encoding)
    accelerator, device = start(device)

    import torch

    from lapa2_ext.cocon.block import Block, fewest_heads
    from lapa2_ext.cocon.host import Host
    from lapa2_ext.cocon.learner import ContentLearner, samples_of
    from lapa2_ext.hf import loading, origins, support
    from lapa2_ext.training import loop
    from lapa2_ext.training.checkpoint import digest

    if mixed_precision is None:
        mixed_precision = loading.has_bfloat16(loading.choose_device(device))
    dtype = DType.bfloat16 if mixed_precision else DType.float32
    network, tokenizer = load_model(model, device, dtype)
    host, origin = Host(network, tokenizer, layer), origins.origin_of(network)
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    support.require_known(network, ids)
    samples = samples_of(ids, host, seed)

    torch.manual_seed(seed)
    block = Block(host.width, fewest_heads(host.width), host.layer, origin)
    learner = ContentLearner(host, block, plain_steps=steps * 9 // 10)
    learner.calibrate(samples[:_CALIBRATION_SAMPLES])
    settings = loop.Settings(steps, batch_size, learning_rate, seed)
    run = {**vars(settings), "layer": host.layer, "mixed_precision": mixed_precision}
    sources = {"data": digest(text), "model": digest(origin.weights)}
    checkpoint = checkpoint_for(accelerator, output, run | sources | {"heads": block.heads}, resume)
    loop.train(accelerator, learner, samples, settings, checkpoint)
    if accelerator.is_main_process:
        block.save(output, **run)
        checkpoint.path.unlink(missing_ok=True)
        print(f"wrote {output}", file=sys.stderr)
    accelerator.end_training()
