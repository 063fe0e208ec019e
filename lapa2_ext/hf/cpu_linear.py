"""Quicker linear layers on a CPU.

A decode step's small-batch GEMMs go to csrc/kernels/cpu/linear.h. On AMD's processors, torch's MKL
leaves AVX-512 unused, so there a prefill's float32 GEMMs go to oneDNN, at twice the speed. A
processor without bfloat16 instructions gets a prefill's GEMMs in float32: with AVX2, that is 8
times faster.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lapa2_ext.ops import kernels
from lapa2_ext.ops.int8 import Int8Weight

_ONEDNN_ROWS = (96, 128, 192, 256, 384, 512)
_BFLOAT16_ROWS = 32  # for more, torch is quicker where the processor multiplies bfloat16
_SLICE = 2**22  # weights are converted to float32 so many at a time


def product_of(layer: Any) -> Callable[[Tensor], Tensor] | None:
    """For inputs in the layer's dtype. A subclass may be quantised or sharded, and gets None."""
    if type(layer) not in (nn.Linear, Conv1D):
        return None
    weight, bias, ops = layer.weight, layer.bias, torch.ops.lapa2_kernels
    if bias is not None and not (is_dense(bias) and bias.dtype == weight.dtype):
        return None
    if isinstance(weight, Int8Weight):
        int8_linear, blocks, outputs = ops.int8_linear.default, weight.blocks, weight.outputs
        return lambda x: int8_linear(x.contiguous(), blocks, outputs, bias)
    if not (is_dense(weight) and (rows := _most_rows(weight.dtype))):
        return None
    matrix = weight.t() if type(layer) is Conv1D else weight
    stock, linear, most = layer.forward, ops.linear.default, rows * matrix.shape[1]

    def product(x: Tensor) -> Any:
        if x.numel() <= most:
            return linear(x.contiguous(), matrix, bias)
        if x.dtype is torch.float32 and prefers_onednn():
            return _through_onednn(x, matrix, bias)
        if x.dtype is torch.bfloat16 and not multiplies_bfloat16():
            return _in_float32(x, matrix, bias)
        return stock(x)

    return product


def is_slowed_by_bfloat16(model: Any) -> bool:
    """Without the instructions, torch is very slow at it, so our kernels must take every matrix.
    Only x86 has been measured, so any other processor counts as slowed."""
    if model.dtype is not torch.bfloat16 or torch.cpu._is_avx512_bf16_supported():
        return False
    module: Any = kernels.extension()
    if isinstance(module, str) or not module.cpu.startswith("AVX"):
        return True
    others = (x for x in model.modules() if not (isinstance(x, nn.Embedding) or product_of(x)))
    return any(weight.dim() > 1 for x in others for weight in x.parameters(recurse=False))


def is_dense(part: Tensor) -> bool:
    is_plain = type(part) is nn.Parameter and part.layout == torch.strided and part.is_cpu
    return is_plain and 1 in part.stride() and part.numel() > 0


@functools.cache
def _most_rows(dtype: torch.dtype) -> int:
    """Up to which our kernel is quicker than torch's. With AMX, that never holds in bfloat16."""
    module: Any = kernels.extension()
    if module.cpu == "portable" or dtype not in (torch.float32, torch.bfloat16):
        return 0
    if dtype is torch.bfloat16 and torch.cpu._is_avx512_bf16_supported():
        return 0 if torch.cpu._is_amx_tile_supported() else _BFLOAT16_ROWS
    return int(module.max_linear_rows)


@functools.cache
def multiplies_bfloat16() -> bool:
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("avx512_bf16") or cpu.get("bf16"))  # on x86, and on Arm


def _in_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    wide, out = x.float(), x.new_empty(*x.shape[:-1], len(weight))
    step = max(_SLICE // weight.shape[1], 1)
    for part in (slice(first, first + step) for first in range(0, len(weight), step)):
        own_bias = None if bias is None else bias[part].float()
        out[..., part] = nn.functional.linear(wide, weight[part].float(), own_bias)
    return out


@functools.cache
def prefers_onednn() -> bool:
    cpu = torch.cpu.get_capabilities()
    is_hindered = str(cpu.get("cpu_name")).startswith("AMD") and bool(cpu.get("avx512_f"))
    return is_hindered and torch.backends.mkldnn.is_available()


def _through_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN keeps megabytes for each shape that it has seen, so it gets only a few."""
    outputs = []
    for part in x.reshape(-1, x.shape[-1]).split(_ONEDNN_ROWS[-1]):
        spare = next(rows for rows in _ONEDNN_ROWS if rows >= len(part)) - len(part)
        padded = nn.functional.pad(part, (0, 0, 0, spare)) if spare else part
        out = torch.ops.mkldnn._linear_pointwise(padded, weight, bias, "none", [], "")
        outputs.append(out[: len(part)])
    return (torch.cat(outputs) if outputs[1:] else outputs[0]).view(*x.shape[:-1], -1)
