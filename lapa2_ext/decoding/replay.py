"""Replaying a decode step as a CUDA graph, which saves the launch of each of its kernels."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class HostSyncs(TorchDispatchMode):
    """Lists the operations that would make the host wait for a device. It works on any device."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
        if func is torch.ops.aten.index.Tensor:  # it has a tag below, but only a mask needs one
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            tags = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
            waits = any(tag in func.tags for tag in tags)
        if waits or len({tensor.device for tensor in tensors if tensor.dim()}) > 1:
            self.found.append(str(func))
        return result


class Replayed:
    """Stands for `step`, which must keep its state in tensors that it updates in place.

    The first call warms up, the second is watched, and the third is captured. Each later call
    overwrites the tensor that the last one returned.
    """

    def __init__(
        self, step: Callable[[], Tensor], eager: Callable[[], Tensor], device: torch.device
    ) -> None:
        """`eager` is the same step, never compiled."""
        self._step, self._eager, self._device = step, eager, device
        self._next = self._warm_up

    def __call__(self) -> Tensor:
        with torch.cuda.device(self._device):
            return self._next()

    def _warm_up(self) -> Tensor:
        self._next = self._watch
        return self._step()  # compiles, loads kernels and runs the op's self-check

    def _watch(self) -> Tensor:
        # A capture that fails can leave torch's CUDA state unusable, so look before trying.
        with HostSyncs() as syncs:
            out = self._eager()
        self._next = self._capture
        if syncs.found:
            self._give_up(f"its {syncs.found[0]} waits for the device")
        return out

    def _capture(self) -> Tensor:
        graph = torch.cuda.CUDAGraph()
        try:
            stream = torch.cuda.Stream()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                out = self._step()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._give_up(str(error).strip().partition("\n")[0])
            return self._step()  # a capture runs nothing, so the state is as it was

        def replay() -> Tensor:
            graph.replay()
            return out

        self._next = replay
        return replay()

    def _give_up(self, reason: str) -> None:
        warnings.warn(f"the model's step runs without a CUDA graph: {reason}", RuntimeWarning, 2)
        self._next = self._step
