"""Which implementation runs a call."""

import functools
import warnings

from lapa2_ext.ops import kernels, lowering, prefill, self_check, triton_backend
from lapa2_ext.ops.inputs import Inputs
from lapa2_ext.ops.lowering import Backend

KERNEL_DEVICES = ("cuda", "cpu")
NAMES = ("auto", "cuda", "triton", "cpu", "torch")

# The compiled kernels are built for decoding: they read the cache again for every few queries.
MAX_DECODE_QUERIES = 16

_warned: set[str] = set()


def choose(x: Inputs) -> Backend:
    if x.backend == "auto":
        return _best(x)
    if x.backend == "torch":
        return lowering.attend
    if x.backend not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(map(repr, NAMES))}, not {x.backend!r}")
    if x.backend == "triton":
        backend, reason = triton_backend.attend, triton_backend.obstacle(x)
    elif x.q.device.type == x.backend:
        backend, reason = kernels.attend, kernels.obstacle(x)
    else:
        reason = f"the tensors are on {x.q.device}"
    if reason is not None:
        raise RuntimeError(f"backend={x.backend!r} cannot run: {reason}")
    return backend


def _best(x: Inputs) -> Backend:
    device, (_, _, queries, size) = x.q.device, x.q.shape
    is_decode = x.query_start is None and queries <= MAX_DECODE_QUERIES
    candidates = [kernels] if is_decode and device.type in KERNEL_DEVICES else []
    if device.type == "cuda":
        candidates.append(triton_backend)

    reasons, failure = [], None
    for backend in candidates:
        if (reason := backend.obstacle(x)) is None:
            if (reason := self_check.failure(backend, device, x.q.dtype, size)) is None:
                if failure:
                    _warn_once(f"lapa2_ext falls back to Triton: {failure}")
                chosen: Backend = backend.attend
                return chosen
            failure = reason
        reasons.append(reason)
    if failure or (reasons and is_decode):
        _warn_once(f"lapa2_ext falls back to PyTorch: {'; '.join(dict.fromkeys(reasons))}")
    if x.query_start is not None:
        return functools.partial(lowering.row_by_row, backend=lambda row: _best(row)(row))
    if is_decode or not (x.q.numel() and x.keys):
        return lowering.attend
    return functools.partial(lowering.attend, plain=prefill.attend_inputs)


def _warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, RuntimeWarning, 3)
        _warned.add(message)
