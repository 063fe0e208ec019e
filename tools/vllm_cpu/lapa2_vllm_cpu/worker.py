"""vLLM's CPU worker, with what it and Triton's interpreter lack here."""

from collections.abc import Callable
from typing import Any

import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from vllm.v1.worker.cpu_worker import CPUWorker


def _with_boolean_mask(method: Callable[..., Any], place: int) -> Callable[..., Any]:
    """The interpreter makes integers of a scalar condition & a block's, and then refuses them."""

    def fixed(builder: InterpreterBuilder, *args: Any) -> Any:
        mask = TensorHandle(args[place].data.astype(bool), args[place].dtype)
        return method(builder, *args[:place], mask, *args[place + 1 :])

    return fixed


InterpreterBuilder.create_masked_load = _with_boolean_mask(InterpreterBuilder.create_masked_load, 1)
InterpreterBuilder.create_masked_store = _with_boolean_mask(
    InterpreterBuilder.create_masked_store, 2
)


class Worker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # it binds memory to a NUMA node
        torch.cuda.get_device_capability = lambda device=None: (9, 0)  # a cache write asks
        super().__init__(*args, **kwargs)
