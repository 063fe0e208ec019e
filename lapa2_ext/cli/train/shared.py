"""What the training commands have in common."""

import math
from typing import Annotated, Any

from typer import Option

from lapa2_ext.cli.common import require_extra

RateOption = Annotated[float, Option(help="At its peak.")]
SeedOption = Annotated[int, Option(min=0, max=2**63 - 1)]
RestartOption = Annotated[
    bool, Option("--resume/--restart", help="What to do with an interrupted run.")
]


def require_rate(learning_rate: float) -> None:
    if not 0 < learning_rate < math.inf:
        raise ValueError("--learning-rate must be above 0 and finite")


def start(device: str) -> tuple[Any, str]:
    """The accelerator, and this process's device."""
    require_extra("train", "accelerate")
    from accelerate import Accelerator

    from lapa2_ext.hf.loading import choose_device

    accelerator = Accelerator(cpu=choose_device(device).type == "cpu")
    return accelerator, str(accelerator.device) if accelerator.num_processes > 1 else device
