"""Our kernels in the place of a model's linear layers, RMS norms and rotary encoding, on a CPU.

For one row, a decode step spends as long on calling small operations as on reading its weights. So
each of these layers becomes one call, and whether it can is decided before the first step.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from lapa2_ext import overrides
from lapa2_ext.hf import cpu_linear
from lapa2_ext.ops import kernels

_ROTARY = "apply_rotary_pos_emb"  # a function in the source of most families


class _Wanted(threading.local):
    here = False


_wanted = _Wanted()


@contextlib.contextmanager
def cpu_layers(model: nn.Module) -> Iterator[None]:
    """Other threads that run the model meanwhile keep its own layers."""
    outer, _wanted.here = _wanted.here, True
    try:
        with overrides.shared(model, "CPU layers", functools.partial(_patched, model)):
            yield
    finally:
        _wanted.here = outer


@contextlib.contextmanager
def _patched(model: nn.Module) -> Iterator[None]:
    has_kernels = not isinstance(kernels.extension(), str)
    layers = [*model.modules()] if has_kernels and next(model.parameters()).is_cpu else []
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if _is_left_alone(layer) and (ours := cpu_linear.product_of(layer) or _norm_of(layer)):
                stack.enter_context(overrides.Override(_or_stock(ours, layer)).on(layer, "forward"))
        for source in {sys.modules.get(type(layer).__module__) for layer in layers}:
            if hasattr(source, _ROTARY):
                patch = functools.partial(_with_our_rotary, source)
                stack.enter_context(overrides.shared(source, _ROTARY, patch))
        yield


def _is_left_alone(layer: nn.Module) -> bool:
    """A `forward` of its own or a hook may bring the weights only when they are needed."""
    return "forward" not in vars(layer) and not layer._forward_pre_hooks


def _is_ours(x: Tensor, dtype: torch.dtype) -> bool:
    if is_compiling() or not _wanted.here or torch.is_grad_enabled():
        return False
    is_plain = type(x) is Tensor and x.dtype is dtype and x.is_cpu and x.numel() > 0
    return is_plain and not torch.is_autocast_enabled("cpu")


def _or_stock(ours: Callable[[Tensor], Tensor], layer: Any) -> Callable[..., Any]:
    stock, weight, dtype, own = layer.forward, layer.weight, layer.weight.dtype, layer._parameters

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and _is_ours(args[0], dtype) and own.get("weight") is weight:
            return ours(*args)
        return stock(*args, **kwargs)

    return forward


def _norm_of(layer: Any) -> Callable[[Tensor], Tensor] | None:
    if not (_is_llamas_norm(type(layer).forward) and cpu_linear.is_dense(weight := layer.weight)):
        return None
    if weight.dim() != 1 or weight.dtype not in kernels.DTYPES:
        return None
    rms_norm, epsilon = torch.ops.lapa2_kernels.rms_norm.default, float(layer.variance_epsilon)
    return lambda x: rms_norm(x.contiguous(), weight, epsilon)


@functools.cache
def _is_llamas_norm(forward: Callable[..., Any]) -> bool:
    """transformers copies its code into each family that has the same formula."""
    if not inspect.isfunction(forward):
        return False
    ours, theirs = forward.__code__, LlamaRMSNorm.forward.__code__
    return all(getattr(ours, x) == getattr(theirs, x) for x in ("co_code", "co_names", "co_consts"))


@contextlib.contextmanager
def _with_our_rotary(source: Any) -> Iterator[None]:
    stock, rotary = getattr(source, _ROTARY), torch.ops.lapa2_kernels.rotary.default

    def rotate(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 4 and not kwargs and _is_ours(args[0], args[2].dtype) and _fits(*args):
            return rotary(*args)
        return stock(*args, **kwargs)

    setattr(source, _ROTARY, rotate if _is_llamas_rotary(stock) else stock)
    try:
        yield
    finally:
        setattr(source, _ROTARY, stock)


def _fits(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Some families rotate only a part of each head."""
    if not (q.dim() == k.dim() == 4 and q.dtype is k.dtype in kernels.DTYPES):
        return False
    is_whole = cos.shape[1:] == q.shape[2:] == k.shape[2:] and q.stride(3) == k.stride(3) == 1
    return is_whole and cos.is_contiguous() and sin.is_contiguous()


@functools.cache
def _is_llamas_rotary(stock: Callable[..., Any]) -> bool:
    """Others have its name, and pair or order the columns in another way. So it is tried."""
    generator = torch.Generator("cpu").manual_seed(0)
    shapes = (2, 4, 3, 8), (2, 2, 3, 8), (2, 3, 8), (2, 3, 8)
    like: dict[str, Any] = {"generator": generator, "dtype": torch.float32, "device": "cpu"}
    sample = [torch.randn(shape, **like) for shape in shapes]
    try:
        torch.testing.assert_close(stock(*sample), torch.ops.lapa2_kernels.rotary(*sample))
    except Exception:  # whatever it raises, it is another function
        return False
    return True
