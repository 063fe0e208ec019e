"""One training command: its processes, its checkpoint and its output."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from rich.console import Console
from torch import nn

from lapa2_ext.hf.loading import choose_device
from lapa2_ext.training import loop
from lapa2_ext.training.checkpoint import Checkpoint


class TrainingRun:
    def __init__(self, output: Path, device: str = "auto", resume: bool = True) -> None:
        self.accelerator = Accelerator(cpu=choose_device(device).type == "cpu")
        self.device = str(self.accelerator.device) if self.accelerator.num_processes > 1 else device
        self.output, self._resume = output, resume
        self._checkpoints: list[Checkpoint] = []

    def say(self, message: str) -> None:
        console = Console(stderr=True, quiet=not self.accelerator.is_main_process)
        console.print(message, markup=False, highlight=False, soft_wrap=True)

    def checkpoint(self, description: dict[str, Any], stage: str = "") -> Checkpoint:
        """`description` has all that affects the result."""
        path = self.output.with_name(f"{self.output.name}{stage}.checkpoint")
        if not self._resume:
            path.unlink(missing_ok=True)
        self.accelerator.wait_for_everyone()
        self._checkpoints.append(Checkpoint(path, description))
        return self._checkpoints[-1]

    def train(
        self,
        module: nn.Module,
        examples: Sequence[Any],
        settings: loop.Settings,
        description: dict[str, Any],
        **adam: Any,
    ) -> None:
        checkpoint = self.checkpoint(vars(settings) | description)
        loop.train(self.accelerator, module, examples, settings, checkpoint, **adam)

    def finish(self, save: Callable[[Path], object], note: str = "") -> None:
        if self.accelerator.is_main_process:
            save(self.output)
            for checkpoint in self._checkpoints:
                checkpoint.path.unlink(missing_ok=True)
        self.say(f"wrote {self.output}{note}")
        self.accelerator.end_training()
