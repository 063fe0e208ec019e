"""vLLM's CPU worker, with what it and Triton's interpreter lack here."""

from collections.abc import Callable
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle
from vllm.v1.worker.cpu_worker import CPUWorker

from lapa2_vllm_cpu import recurrent


def _with_boolean_mask(method: Callable[..., Any], place: int) -> Callable[..., Any]:
    """The interpreter makes integers of a scalar condition & a block's, and then refuses them."""

    def fixed(builder: InterpreterBuilder, *args: Any) -> Any:
        mask = TensorHandle(args[place].data.astype(bool), args[place].dtype)
        return method(builder, *args[:place], mask, *args[place + 1 :])

    return fixed


def _with_own_arguments(launch: Callable[..., Any]) -> Callable[..., Any]:
    """The convolution's grid function writes to the arguments, which only the interpreter minds."""

    def fixed(executor: GridExecutor, *args: Any, **kwargs: Any) -> Any:
        if callable(grid := executor.grid):
            executor.grid = lambda arguments: grid(dict(arguments))
        return launch(executor, *args, **kwargs)

    return fixed


def _with_one_config(tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
    """There is no GPU to time the others on."""
    tuner.configs = tuner.configs[:1]
    return _tuned_run(tuner, *args, **kwargs)


_tuned_run, Autotuner.run = Autotuner.run, _with_one_config
GridExecutor.__call__ = _with_own_arguments(GridExecutor.__call__)
InterpreterBuilder.create_masked_load = _with_boolean_mask(InterpreterBuilder.create_masked_load, 1)
InterpreterBuilder.create_masked_store = _with_boolean_mask(
    InterpreterBuilder.create_masked_store, 2
)


class Worker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # it binds memory to a NUMA node
        torch.cuda.get_device_capability = lambda device=None: (9, 0)  # a cache write asks
        super().__init__(*args, **kwargs)
        if self.model_config.is_hybrid:
            recurrent.use_triton()
