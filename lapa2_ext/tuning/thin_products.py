"""Sends the thin matrix products of a decode step on a CPU to csrc/kernels/cpu/linear.h."""

import contextlib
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
def thin_products(model: nn.Module) -> Iterator[None]:
    """Other threads that run the model meanwhile keep torch's own products."""

    @contextlib.contextmanager
    def patch() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in filter(_suits, model.modules()):
                stack.enter_context(overrides.Override(_forward_of(layer)).on(layer, "forward"))
            yield

    outer, _wanted.here = _wanted.here, True
    try:
        with overrides.shared(model, "thin products", patch):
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


def _forward_of(layer: Any) -> Callable[..., Any]:
    stock, linear = layer.forward, torch.ops.lapa2_kernels.linear.default
    weight, bias = layer.weight.t() if isinstance(layer, Conv1D) else layer.weight, layer.bias
    module: Any = kernels.extension()
    most = module.max_linear_rows * weight.shape[1]

    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _wanted.here or kwargs or torch.is_grad_enabled():
            return stock(*args, **kwargs)
        (x,) = args
        fits = type(x) is Tensor and x.dtype == weight.dtype and 0 < x.numel() <= most
        if fits and not torch.is_autocast_enabled("cpu"):
            return linear(x.contiguous(), weight, bias)
        return stock(x)

    return forward
