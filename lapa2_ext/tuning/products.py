"""Quicker linear layers on a CPU.

The thin products of a decode step go to csrc/kernels/cpu/linear.h. On AMD's processors, torch's MKL
leaves AVX-512 unused, so there a prefill's float32 products go to oneDNN, at twice the speed.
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


class _Wanted(threading.local):
    here = False


_wanted = _Wanted()


@contextlib.contextmanager
def tuned_products(model: nn.Module) -> Iterator[None]:
    """Other threads that run the model meanwhile keep torch's own products."""

    @contextlib.contextmanager
    def patch() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in filter(_suits, model.modules()):
                stack.enter_context(overrides.Override(_forward_of(layer)).on(layer, "forward"))
            yield

    outer, _wanted.here = _wanted.here, True
    try:
        with overrides.shared(model, "products", patch):
            yield
    finally:
        _wanted.here = outer


def _suits(layer: Any) -> bool:
    """A subclass, or a layer with its own `forward`, may be quantised, sharded or offloaded."""
    module = kernels.extension()
    if type(layer) not in (nn.Linear, Conv1D) or "forward" in vars(layer):
        return False
    if isinstance(module, str) or module.cpu == "portable":
        return False
    weight, bias = layer.weight, layer.bias
    for part in (weight,) if bias is None else (weight, bias):
        is_dense = type(part) is nn.Parameter and part.layout == torch.strided and part.is_cpu
        if not (is_dense and 1 in part.stride() and part.numel() and part.dtype == weight.dtype):
            return False
    has_matrix_unit = torch.cpu._is_amx_tile_supported()  # which torch uses for bfloat16
    return weight.dtype is torch.float32 or (weight.dtype is torch.bfloat16 and not has_matrix_unit)


@functools.cache
def prefers_onednn() -> bool:
    cpu = torch.cpu.get_capabilities()
    is_hindered = str(cpu.get("cpu_name")).startswith("AMD") and bool(cpu.get("avx512_f"))
    return is_hindered and torch.backends.mkldnn.is_available()


def _forward_of(layer: Any) -> Callable[..., Any]:
    stock, linear = layer.forward, torch.ops.lapa2_kernels.linear.default
    weight, bias = layer.weight.t() if isinstance(layer, Conv1D) else layer.weight, layer.bias
    module: Any = kernels.extension()
    most = module.max_linear_rows * weight.shape[1]

    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _wanted.here or kwargs or torch.is_grad_enabled():
            return stock(*args, **kwargs)
        (x,) = args
        if type(x) is not Tensor or x.dtype != weight.dtype or torch.is_autocast_enabled("cpu"):
            return stock(x)
        if 0 < x.numel() <= most:
            return linear(x.contiguous(), weight, bias)
        if x.numel() and x.dtype is torch.float32 and prefers_onednn():
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return stock(x)

    return forward
