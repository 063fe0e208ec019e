"""Replaying a decode step as a CUDA graph, which saves the launch of each of its kernels."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves

_capturing = threading.Lock()  # torch allows a process one capture at a time
# For each device, graphs that are done with. torch never reuses the memory of a deleted graph, and
# cannot free it during a capture, so each new graph takes over the pool of one of these.
# Each pool has a stream of its own. cuBLAS keeps a workspace for a stream, which a capture takes
# from its pool, and torch frees that with any graph of the stream. So no graph may use another's.
_idle: dict[int, list[tuple[torch.cuda.CUDAGraph, torch.cuda.Stream]]] = {}


class DispatchMode(TorchDispatchMode):
    """torch's own also sets flags of the whole process, which other threads' compilers read."""

    def __enter__(self) -> Self:
        _push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _pop_mode()


def waits_for_device(func: Any, args: Any) -> bool:
    """Whether an operation's result, or the shape of that, depends on the values of a tensor."""
    if func is torch.ops.aten.index.Tensor:  # it has a tag below, but only a mask needs one
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    tags = func.tags
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


class HostSyncs(DispatchMode):
    """Lists the operations that would make the host wait for a device. It works on any device."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
        if (
            waits_for_device(func, args)
            or len({tensor.device for tensor in tensors if tensor.dim()}) > 1
        ):
            self.found.append(str(func))
        return result


def capture(step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
    """A function that replays `step` on the current stream, and the tensor that this then fills.

    `torch.cuda.graph` would wait for the whole device and empty the allocator's cache, and when a
    capture fails it leaves its own stream current.
    """
    device = torch.cuda.current_device()
    idle = _idle.setdefault(device, [])
    with _capturing:
        earlier, stream = idle.pop() if idle else (None, torch.cuda.Stream(device))
        with torch.cuda.stream(stream):
            try:
                with _recording(earlier.pool() if earlier else None) as graph:
                    out = step()
            except RuntimeError:
                # torch's random generator stays in its capturing state until a capture ends well.
                with _recording(None):
                    torch.zeros(1, device="cuda")
                raise
        del earlier  # under the lock, since that changes the generator too

    def replay() -> None:
        graph.replay()

    weakref.finalize(replay, idle.append, (graph, stream))
    return replay, out


@contextlib.contextmanager
def _recording(pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
    graph, pool = torch.cuda.CUDAGraph(), pool or torch.cuda.graph_pool_handle()
    with torch.inference_mode(False):  # the generator's tensors outlive this graph
        graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield graph
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch 2.11 leaves its allocator in the capture, where it frees no memory.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
                torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
            raise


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
        self._next: Callable[[], Tensor] = self._warm_up

    def __call__(self) -> Tensor:
        with torch.accelerator.device_index(self._device.index):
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

    def _capture(self, is_retry: bool = False) -> Tensor:
        try:
            replay_graph, out = capture(self._step)
        except torch.OutOfMemoryError:
            if is_retry:
                raise
            torch.cuda.empty_cache()  # which the allocator does by itself, but not in a capture
            return self._capture(is_retry=True)
        except RuntimeError as error:
            self._give_up(str(error.__context__ or error).strip().partition("\n")[0])
            return self._step()  # a capture runs nothing, so the state is as it was

        def replay() -> Tensor:
            replay_graph()
            return out

        self._next = replay
        return replay()

    def _give_up(self, reason: str) -> None:
        warnings.warn(f"the model's step runs without a CUDA graph: {reason}", RuntimeWarning, 2)
        self._next = self._step
