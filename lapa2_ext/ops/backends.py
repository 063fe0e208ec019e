"""Which implementation runs a call."""

import warnings
from collections.abc import Callable

from torch import Tensor

from lapa2_ext.ops import kernels, prefill, pytorch, self_check
from lapa2_ext.ops.inputs import Inputs

KERNEL_DEVICES = ("cuda", "cpu")
NAMES = ("auto", *KERNEL_DEVICES, "torch")

# The kernels are built for decoding: they read the cache again for every few queries.
MAX_DECODE_QUERIES = 16

_warned: set[str] = set()


def choose(backend: str, x: Inputs) -> Callable[[Inputs], tuple[Tensor, Tensor]]:
    device = x.q.device
    if backend == "auto":
        if x.q.shape[2] > MAX_DECODE_QUERIES and x.q.numel() and x.k.numel():
            return prefill.attend_inputs
        if device.type not in KERNEL_DEVICES:
            return pytorch.attend
        reason = kernels.obstacle(x) or self_check.failure(device, x.q.dtype, x.q.shape[3])
        if reason is None:
            return kernels.attend
        if reason not in _warned:
            warnings.warn(f"lapa2_ext falls back to PyTorch: {reason}", RuntimeWarning, 2)
            _warned.add(reason)
        return pytorch.attend
    if backend == "torch":
        return pytorch.attend
    if backend not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(map(repr, NAMES))}, not {backend!r}")
    reason = kernels.obstacle(x) if device.type == backend else f"the tensors are on {device}"
    if reason is not None:
        raise RuntimeError(f"backend={backend!r} cannot run: {reason}")
    return kernels.attend
