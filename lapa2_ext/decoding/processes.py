"""The processes of one job under torchrun or accelerate launch. A lone one is a group too."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

T = TypeVar("T")

# A batch may take hours. A process that dies closes its connections, which is noticed at once.
_PATIENCE = datetime.timedelta(days=1)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def own_device(self, wanted: str) -> str:
        """The GPUs of a machine go to its processes in turn."""
        if self.size == 1 or wanted not in ("auto", "cuda") or not torch.cuda.is_available():
            return wanted
        return f"cuda:{int(os.environ.get('LOCAL_RANK', self.rank)) % torch.cuda.device_count()}"

    def gather(self, own: T) -> list[T]:
        """Every process's value, by rank, for every process."""
        values: list[Any] = [own] * self.size
        if self.size > 1:
            try:
                distributed.all_gather_object(values, own)
            except RuntimeError as error:
                raise RuntimeError("another process of this job has stopped") from error
        return values


@contextlib.contextmanager
def joined() -> Iterator[ProcessGroup]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield ProcessGroup()
        return
    distributed.init_process_group("gloo", timeout=_PATIENCE)  # only texts travel
    try:
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
