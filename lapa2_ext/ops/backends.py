"""Which implementation runs a call."""

import functools
import warnings
from types import ModuleType

import torch

from lapa2_ext.ops import kernels, lowering, prefill, self_check, triton_backend
from lapa2_ext.ops.inputs import MAX_DECODE_QUERIES, Inputs
from lapa2_ext.ops.lowering import Backend

KERNEL_DEVICES = ("cuda", "cpu")
NAMES = ("auto", "cuda", "triton", "cpu", "torch")

_USUAL = self_check.Form(torch.float32, 64)

_warned: set[str] = set()


def choose(x: Inputs) -> Backend:
    if x.backend == "auto":
        return _best(x)
    if x.backend == "torch":
        return lowering.attend
    if x.backend not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(map(repr, NAMES))}, not {x.backend!r}")
    backend: Backend
    if x.backend == "triton":
        backend, reason = triton_backend.attend, triton_backend.unsupported_reason(x)
    elif x.q.device.type == x.backend:
        backend, reason = kernels.attend, kernels.unsupported_reason(x)
    else:
        reason = f"the tensors are on {x.q.device}"
    if reason is not None:
        raise RuntimeError(f"backend={x.backend!r} cannot run: {reason}")
    return backend


def candidates(device: torch.device, is_decode: bool = True) -> dict[ModuleType, str]:
    """The kernels with their names, the fastest first."""
    found = {}
    if is_decode and device.type in KERNEL_DEVICES:
        found[kernels] = f"the {device.type.upper()} kernel"
    if device.type == "cuda":
        found[triton_backend] = "Triton"
    return found


def describe(device: torch.device, form: self_check.Form = _USUAL) -> str:
    """What decodes on this device, and how to get a faster kernel if there is one."""
    reasons: list[str] = []
    for backend, name in candidates(device).items():
        reason = backend.device_obstacle(device) or self_check.failure(backend, device, form)
        if reason is None:
            return f"{name}, because {reasons[0]}" if reasons else name
        reasons.append(reason)
    return f"PyTorch, because {'; '.join(reasons) or 'it has no kernel'}"


def kernel_for(x: Inputs) -> ModuleType | str:
    """The fastest that takes these inputs and has passed its self-check, or why there is none."""
    reasons: list[str] = []
    is_notable = False
    for backend in candidates(x.q.device, x.is_decode):
        reason = backend.unsupported_reason(x)
        if reason is None:
            if (reason := self_check.failure(backend, x.q.device, self_check.Form.of(x))) is None:
                if is_notable:
                    _warn_once(f"lapa2_ext falls back to Triton: {reasons[0]}")
                return backend
            is_notable = True
        is_notable |= backend.device_obstacle(x.q.device) is not None
        reasons.append(reason)
    return "; ".join(dict.fromkeys(reasons))


def _best(x: Inputs) -> Backend:
    if not isinstance(kernel := kernel_for(x), str):
        chosen: Backend = kernel.attend
        return chosen
    if kernel and (x.is_decode or self_check.FAILED in kernel):
        _warn_once(f"lapa2_ext falls back to PyTorch: {kernel}")
    if x.query_start is not None:
        return functools.partial(lowering.row_by_row, backend=lambda row: _best(row)(row))
    if x.q.shape[2] <= MAX_DECODE_QUERIES or not (x.q.numel() and x.keys):
        return lowering.attend
    return functools.partial(lowering.attend, plain=prefill.attend_inputs)


def _warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, RuntimeWarning, 3)
        _warned.add(message)
