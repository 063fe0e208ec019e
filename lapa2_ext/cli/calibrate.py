"""`lapa2 calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from lapa2_ext.cli import flags, inputs
from lapa2_ext.records.outputs import require_writable


def calibrate(
    model: Annotated[str, Option(help="A chat model: a Hugging Face name or a folder.")],
    output: Annotated[Path, Option(help="The file to write, for --heads.")] = Path(
        "heads.safetensors"
    ),
    steps: Annotated[
        int | None,
        Option(
            min=1,
            max=100_000,
            help="More steps give better heads.  [default: 150, or 40 in float32 on a CPU]",
        ),
    ] = None,
    seed: flags.Seed = 0,
    resume: flags.Restart = True,
    overwrite: flags.Overwrite = False,
    device: flags.Device = "auto",
    dtype: Annotated[
        flags.DType, Option(help="auto is bfloat16 where the device has it, else float32.")
    ] = flags.DType.auto,
) -> None:
    """Learn how much each attention head of a model should look at a rule.

    It needs no data and no labels, and the model stays as it is.
    """
    require_writable(output, overwrite, model)
    inputs.require_trainable(dtype)

    from lapa2_ext.calibration import learner
    from lapa2_ext.training.run import TrainingRun

    run = TrainingRun(output, device, resume)
    dtype = inputs.training_dtype(run.device, None) if dtype == flags.DType.auto else dtype
    network, tokenizer = inputs.load_model(model, run.device, dtype)
    if not tokenizer.chat_template:
        raise ValueError(
            f"model {model!r} has no chat template, and the training examples are chats"
        )
    learner.calibrate(run, network, tokenizer, steps, seed)
