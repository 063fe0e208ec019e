"""The training loop. A step's batch and rate depend only on its number, so resuming is exact."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from lapa2_ext.training.checkpoint import Checkpoint

_SAVE_SECONDS = 20  # between checkpoints, and so many for each second that one takes
_REPORTS = 5
_HELD_OUT_FRACTION, _MOST_HELD_OUT = 0.05, 64


@dataclass(frozen=True)
class Settings:
    steps: int
    batch_size: int  # over all processes
    learning_rate: float
    seed: int

    def rate(self, step: int) -> float:
        """Up over the first twentieth, then down in a line."""
        return self.learning_rate * min(20 * (step + 1) / self.steps, 1) * (1 - step / self.steps)


def split(examples: Sequence[Any], seed: int) -> tuple[list[Any], list[Any]]:
    """The examples to train on, and those held out. Fewer than 20 are too few to hold any out."""
    count = min(int(len(examples) * _HELD_OUT_FRACTION), _MOST_HELD_OUT)
    shuffled = [examples[i] for i in np.random.default_rng(seed).permutation(len(examples))]
    return shuffled[count:], shuffled[:count]


def train(
    accelerator: Accelerator,
    module: torch.nn.Module,
    examples: Sequence[Any],
    settings: Settings,
    checkpoint: Checkpoint,
    **adam: Any,
) -> None:
    """`module` holds what is trained, and maps a list of examples to their losses."""
    rank, processes = accelerator.process_index, accelerator.num_processes
    if settings.batch_size < processes:
        raise ValueError(f"a batch of {settings.batch_size} cannot feed {processes} processes")
    examples, held_out = split(examples, settings.seed)
    optimizer = torch.optim.AdamW(module.parameters(), fused=True, **{"weight_decay": 0, **adam})
    done = checkpoint.restore(module, optimizer)
    shared, stepper = accelerator.prepare(module, optimizer, device_placement=[False, False])
    console = Console(stderr=True, highlight=False, quiet=not accelerator.is_main_process)

    def report(step: int, losses: list[float]) -> None:
        figures = [f"loss {np.mean(losses):.3f}"] if losses else []
        if accelerator.is_main_process and held_out:
            figures.append(f"held-out loss {_mean_loss(module, held_out, settings.batch_size):.3f}")
        console.print(", ".join([f"step {step} of {settings.steps}", *figures]))
        losses.clear()

    if done:
        console.print(f"resuming from {checkpoint.path}", markup=False, soft_wrap=True)
    losses: list[float] = []
    report(done, losses)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    due = time.monotonic() + _SAVE_SECONDS
    with Progress(*columns, console=console) as progress, _deferred_signals() as signals:
        bar = progress.add_task("Training", total=settings.steps, completed=done)
        for step in range(done + 1, settings.steps + 1):
            batch = _batch(examples, step - 1, settings)[rank::processes]
            loss = shared(batch).sum() * processes / settings.batch_size
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = settings.rate(step - 1)
            stepper.step()
            stepper.zero_grad()

            news = torch.stack([loss.detach(), loss.new_tensor(len(signals))])
            mean_loss, stop = accelerator.reduce(news, "mean").tolist()
            if not math.isfinite(mean_loss):
                raise RuntimeError(
                    f"the loss is not finite at step {step}; lower the learning rate"
                )
            losses.append(mean_loss)
            if accelerator.is_main_process and (stop or time.monotonic() > due):
                start = time.monotonic()
                checkpoint.save(step, module, optimizer)
                due = time.monotonic() + _SAVE_SECONDS * max(time.monotonic() - start, 1)
            progress.advance(bar)
            if stop:
                console.print(f"stopped after step {step}; the same command goes on from there")
                raise KeyboardInterrupt
            if step == settings.steps or step % math.ceil(settings.steps / _REPORTS) == 0:
                report(step, losses)


def _batch(examples: Sequence[Any], step: int, settings: Settings) -> list[Any]:
    first = step * settings.batch_size
    places = [divmod(i, len(examples)) for i in range(first, first + settings.batch_size)]
    orders = {
        epoch: np.random.default_rng([settings.seed, epoch]).permutation(len(examples))
        for epoch in {epoch for epoch, _ in places}
    }
    return [examples[orders[epoch][index]] for epoch, index in places]


@torch.no_grad()
def _mean_loss(module: torch.nn.Module, examples: list[Any], batch_size: int) -> float:
    module.eval()
    losses = [module(examples[i : i + batch_size]) for i in range(0, len(examples), batch_size)]
    module.train()
    return float(torch.cat(losses).mean())


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Lists a first Ctrl-C or SIGTERM, so that the step can end and be saved. A second one acts."""
    caught: list[int] = []

    def defer(number: int, _: object) -> None:
        caught.append(number)
        signal.signal(number, previous[number])

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    previous = {int(number): signal.signal(number, defer) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
