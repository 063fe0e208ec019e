"""Quicker linear layers on a CPU.

A decode step's small-batch GEMMs go to csrc/kernels/cpu/linear.h. On AMD's processors, torch's MKL
leaves AVX-512 unused, so there a prefill's float32 GEMMs go to oneDNN, at twice the speed.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lapa2_ext import overrides
from lapa2_ext.ops import kernels

_ONEDNN_ROWS = (96, 128, 192, 256, 384, 512)


class _Wanted(threading.local):
    here = False


_wanted = _Wanted()


@contextlib.contextmanager
def cpu_linear_layers(model: nn.Module) -> Iterator[None]:
    """Other threads that run the model meanwhile keep torch's own products."""

    @contextlib.contextmanager
    def patch() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in filter(_suits, model.modules()):
                stack.enter_context(overrides.Override(_forward_of(layer)).on(layer, "forward"))
            yield

    outer, _wanted.here = _wanted.here, True
    try:
        with overrides.shared(model, "linear layers", patch):
            yield
    finally:
        _wanted.here = outer


def _suits(layer: Any) -> bool:
    """A subclass, or a layer with its own `forward`, may be quantised, sharded or offloaded."""
    module = kernels.extension()
    if type(layer) not in (nn.Linear, Conv1D) or "forward" in vars(layer):
        return False
    return not isinstance(module, str) and module.cpu != "portable" and layer.weight.is_cpu


def _is_dense(part: Tensor, dtype: torch.dtype) -> bool:
    is_plain = type(part) is nn.Parameter and part.layout == torch.strided and part.is_cpu
    return is_plain and part.dtype == dtype and 1 in part.stride() and part.numel() > 0


@functools.cache
def prefers_onednn() -> bool:
    cpu = torch.cpu.get_capabilities()
    is_hindered = str(cpu.get("cpu_name")).startswith("AMD") and bool(cpu.get("avx512_f"))
    return is_hindered and torch.backends.mkldnn.is_available()


def _forward_of(layer: Any) -> Callable[..., Any]:
    stock, linear = layer.forward, torch.ops.lapa2_kernels.linear.default
    module: Any = kernels.extension()
    has_matrix_unit = torch.cpu._is_amx_tile_supported()  # which torch uses for bfloat16
    dtypes = (torch.float32,) if has_matrix_unit else (torch.float32, torch.bfloat16)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _wanted.here or kwargs or torch.is_grad_enabled():
            return stock(*args, **kwargs)
        (x,), weight, bias = args, layer.weight, layer.bias  # a hook may just have brought these
        if type(x) is not Tensor or x.dtype not in dtypes or torch.is_autocast_enabled("cpu"):
            return stock(x)
        if not (_is_dense(weight, x.dtype) and (bias is None or _is_dense(bias, x.dtype))):
            return stock(x)
        weight = weight.t() if type(layer) is Conv1D else weight
        if 0 < x.numel() <= module.max_linear_rows * weight.shape[1]:
            return linear(x.contiguous(), weight, bias)
        if x.numel() and x.dtype is torch.float32 and prefers_onednn():
            return _through_onednn(x, weight, bias)
        return stock(x)

    return forward


def _through_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN keeps megabytes for each shape that it has seen, so it gets only a few."""
    outputs = []
    for part in x.reshape(-1, x.shape[-1]).split(_ONEDNN_ROWS[-1]):
        spare = next(rows for rows in _ONEDNN_ROWS if rows >= len(part)) - len(part)
        padded = nn.functional.pad(part, (0, 0, 0, spare)) if spare else part
        out = torch.ops.mkldnn._linear_pointwise(padded, weight, bias, "none", [], "")
        outputs.append(out[: len(part)])
    return (torch.cat(outputs) if outputs[1:] else outputs[0]).view(*x.shape[:-1], -1)
