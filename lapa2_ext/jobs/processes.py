"""One job in several processes, as torchrun and accelerate launch start them."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")

# A batch may take hours. A process that dies closes its connections, which is noticed at once.
_TIMEOUT = datetime.timedelta(days=1)


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


@contextlib.contextmanager
def joined(device: str) -> Iterator[str]:
    """Gives this process's device. The GPUs of a machine go to its processes in turn."""
    if count() == 1:
        yield device
        return
    import torch
    from accelerate import PartialState

    state = PartialState(cpu=True, timeout=_TIMEOUT)  # only texts travel
    if device in ("auto", "cuda") and torch.cuda.is_available():
        device = f"cuda:{state.local_process_index % torch.cuda.device_count()}"
    try:
        yield device
    finally:
        state.destroy_process_group()


def gather(own: T) -> list[T]:
    """Every process's value, by rank, for every process."""
    from accelerate.utils import gather_object

    try:
        return list(gather_object([own])) if count() > 1 else [own]
    except RuntimeError as error:
        raise RuntimeError("another process of this job has stopped") from error
