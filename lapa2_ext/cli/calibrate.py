"""`lapa2 calibrate`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from lapa2_ext.cli import common
from lapa2_ext.cli.train_shared import RestartOption, SeedOption, checkpoint_for, start
from lapa2_ext.records.outputs import require_writable

_GROUPS = 2  # of lessons in a step, unless there are more processes
_STEPS, _SLOW_STEPS = 150, 40  # the aim is half an hour for a 360M model on two cores
_ANSWER_TOKENS = 48
_LEARNING_RATE = 0.12
_ADAM = {"betas": (0.8, 0.98), "weight_decay": 0.1}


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
    seed: SeedOption = 0,
    resume: RestartOption = True,
    overwrite: common.OverwriteOption = False,
    device: common.DeviceOption = "auto",
    dtype: Annotated[
        common.DType, Option(help="auto is bfloat16 where the device has it, else float32.")
    ] = common.DType.auto,
) -> None:
    """Learn how much each attention head of a model should look at a rule.

    It needs no data and no labels, and the model stays as it is.
    """
    require_writable(output, overwrite, model)
    accelerator, device = start(device)

    from lapa2_ext import generate
    from lapa2_ext.calibration import lessons
    from lapa2_ext.calibration.learner import HeadLearner
    from lapa2_ext.hf import loading, origins
    from lapa2_ext.hf.head_files import save_heads
    from lapa2_ext.training import loop
    from lapa2_ext.training.checkpoint import digest

    if dtype == common.DType.auto:
        is_quick = loading.has_bfloat16(loading.choose_device(device))
        dtype = common.DType.bfloat16 if is_quick else common.DType.float32
    network, tokenizer = common.load_model(model, device, dtype)
    if not tokenizer.chat_template:
        raise ValueError(f"model {model!r} has no chat template, and the lessons are chats")
    learner = HeadLearner(network, tokenizer)
    is_slow = network.device.type == "cpu" and dtype != common.DType.bfloat16
    steps = steps or (_SLOW_STEPS if is_slow else _STEPS)
    settings = loop.Settings(steps, max(_GROUPS, accelerator.num_processes), _LEARNING_RATE, seed)
    run = {"model": digest(origins.origin_of(network).weights), **vars(settings)}
    checkpoint = checkpoint_for(
        accelerator, output, run | {"lessons": digest(lessons.MATERIAL)}, resume
    )

    questions = lessons.MATERIAL["questions"]
    if accelerator.is_main_process:
        print(f"asking the model {len(questions)} questions", file=sys.stderr)
    chats = [*map(lessons.plain_chat, questions)]
    results = generate(
        network,
        tokenizer,
        chats,
        boost=0,
        do_sample=False,
        max_new_tokens=_ANSWER_TOKENS,
        batch_size=64,
    )
    answers = {x: said for x, y in zip(questions, results, strict=True) if (said := y.text.strip())}
    if not answers:
        raise ValueError(f"model {model!r} answers nothing, so no lesson can be made")
    groups = lessons.Teacher(answers, seed).groups(steps * settings.batch_size)
    network.requires_grad_(False)
    loop.train(accelerator, learner, groups, settings, checkpoint, **_ADAM)
    if accelerator.is_main_process:
        save_heads(output, learner.heads())
        checkpoint.path.unlink(missing_ok=True)
        print(f"wrote {output}; pass it as --heads, or heads= in Python", file=sys.stderr)
    accelerator.end_training()
