"""What the training commands have in common."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from lapa2_ext.training.checkpoint import Checkpoint

MOST_BATCH = 100_000

TextOption = Annotated[Path, Option(help="A plain text, or records with a `text`.")]
MixedOption = Annotated[
    bool | None, Option(help="Compute in bfloat16.  [default: where the device has it]")
]
RateOption = Annotated[float, Option(help="The learning rate at its peak.")]
SeedOption = Annotated[int, Option(min=0, max=2**63 - 1, help="Makes the run repeatable.")]
RestartOption = Annotated[
    bool, Option("--resume/--restart", help="What to do with an interrupted run.")
]


def require_rate(learning_rate: float) -> None:
    if not 0 < learning_rate < math.inf:
        raise ValueError("--learning-rate must be above 0 and finite")


def start(device: str) -> tuple[Any, str]:
    """The accelerator, and this process's device."""
    from accelerate import Accelerator

    from lapa2_ext.hf.loading import choose_device

    accelerator = Accelerator(cpu=choose_device(device).type == "cpu")
    return accelerator, str(accelerator.device) if accelerator.num_processes > 1 else device


def checkpoint_for(
    accelerator: Any, output: Path, run: dict[str, Any], resume: bool
) -> "Checkpoint":
    from lapa2_ext.training.checkpoint import Checkpoint

    checkpoint = Checkpoint(output.with_name(f"{output.name}.checkpoint"), run)
    if not resume:
        checkpoint.path.unlink(missing_ok=True)
    accelerator.wait_for_everyone()
    return checkpoint
