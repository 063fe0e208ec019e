"""Keeping a job within the memory."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import psutil
import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

T = TypeVar("T")


def require_memory(size: int, what: str) -> None:
    """Linux grants more than it has, and then kills the process. A GPU refuses by itself."""
    if size > (free := psutil.virtual_memory().available):
        raise MemoryError(f"{what} needs {size / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB are free")


@dataclass
class BatchLimit:
    """The most items in a batch. It is halved each time that the memory runs out."""

    size: int
    items: str  # their name in messages
    remedy: str  # what to lower when even the smallest batch does not fit

    def run(
        self, job: Callable[[int], T], left: int, least: int = 1, undo: Callable[[], object] = int
    ) -> T:
        """`job` takes a batch size, which is between `least` and the items that are `left`. `undo`
        is called before it is tried again."""
        size = max(min(self.size, left), least)
        while True:
            try:
                return job(size)
            except (MemoryError, RuntimeError) as error:
                if not _is_lack_of_memory(error):
                    raise
                if size <= least:
                    cause = f" ({error})" if str(error) else ""
                    message = f"out of memory{cause}; lower {self.remedy}"
                    raise torch.OutOfMemoryError(message) from error
            undo()
            clear_device_cache(garbage_collection=True)
            self.size = size = max(size // 2, least)
            warnings.warn(
                f"out of memory; going on with {size} {self.items} at a time", stacklevel=1
            )


def _is_lack_of_memory(error: Exception) -> bool:
    is_named = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_named or should_reduce_batch_size(error)
