"""Sends the thin matrix products of a decode step on a CPU to csrc/kernels/cpu/linear.cpp."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lapa2_ext.ops import kernels


def thin_products(rows: int, like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """For a pass of this many rows, with weights `like` these. It acts on this thread alone."""
    module = kernels.extension()
    if isinstance(module, str) or module.cpu == "portable" or rows > module.max_linear_rows:
        return contextlib.nullcontext()
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not _is_plain(like):
        return contextlib.nullcontext()
    return _ThinProducts(module.max_linear_rows)


class _ThinProducts(TorchFunctionMode):
    def __init__(self, max_rows: int) -> None:
        super().__init__()
        self._max_rows, self._linear = max_rows, torch.ops.lapa2_kernels.linear.default

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in (torch.nn.functional.linear, torch.addmm) and len(args) == 3 and not kwargs:
            # GPT-2 calls addmm(bias, x, weight), with the weight transposed.
            x, weight, bias = (args[1], args[2].t(), args[0]) if func is torch.addmm else args
            if self._fits(x, weight, bias):
                return self._linear(x.contiguous(), weight, bias)
        return func(*args, **(kwargs or {}))

    def _fits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        if not (_is_plain(x) and _is_plain(weight) and weight.dim() == 2 and 1 in weight.stride()):
            return False
        if bias is not None and not (
            _is_plain(bias) and bias.shape == weight.shape[:1] and bias.is_contiguous()
        ):
            return False
        if x.dtype != weight.dtype or (bias is not None and bias.dtype != weight.dtype):
            return False
        return weight.numel() > 0 and 0 < x.numel() <= self._max_rows * weight.shape[1]


def _is_plain(x: Tensor) -> bool:
    """A subclass may be a quantised or sharded weight, with products of its own."""
    is_dense = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return is_dense and x.is_cpu and x.dtype in (torch.float32, torch.bfloat16)
