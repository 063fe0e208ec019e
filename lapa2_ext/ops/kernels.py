"""The compiled extension: loading it, what it takes, and calling it."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lapa2_ext.ops.inputs import Inputs, LayerTensors, as_int32, contiguous, dense_rows, scale_for

DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_Op = Callable[..., tuple[Tensor, Tensor]]
_REBUILD = "`pip install --force-reinstall --no-deps .` in a clone builds the faster kernel"


@functools.cache
def extension() -> ModuleType | str:
    """lapa2_ext._C, or the reason why there is none."""
    try:
        return importlib.import_module("lapa2_ext._C")
    except ImportError as error:
        return f"the compiled extension did not load ({error}); with GCC or Clang, {_REBUILD}"


@functools.cache
def device_obstacle(device: torch.device) -> str | None:
    """Why no kernel runs on this device, or None if one does."""
    module = extension()
    if isinstance(module, str):
        return module
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        return f"there is no kernel for {device.type} tensors"
    if torch.version.hip:
        return "there is no kernel for ROCm"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than compute capability 8.0"
    if module.cuda is None:
        return f"lapa2_ext was built without nvcc; {_getting_nvcc()}, then {_REBUILD}"
    return None


def _getting_nvcc() -> str:
    """A later one than torch's may need a later driver. pip has nvcc only from CUDA 13 on."""
    version = str(torch.version.cuda)
    if version.startswith("12."):
        return f"install the CUDA Toolkit {version}"
    return f'run `pip install "cuda-toolkit[nvcc,cccl]=={version}.*"`'


def unsupported_reason(x: Inputs) -> str | None:
    """Why the kernel cannot take these inputs, or None if it can."""
    if reason := device_obstacle(x.q.device):
        return reason
    module: Any = extension()
    size = x.q.shape[3]
    if x.query_start is not None:
        return "the kernel needs the same number of queries in each row"
    if x.k.dtype not in DTYPES:
        return f"the kernel does not take {x.k.dtype}"
    if size > module.max_head_size:
        return f"head size {size} is above the kernel's {module.max_head_size}"
    if x.v.shape[3] != size:
        return "the kernel needs keys and values of one head size"
    if x.spans.shape[1] > module.max_spans:
        return f"{x.spans.shape[1]} spans are more than the kernel's {module.max_spans}"
    if size > 1 and not x.k.stride(3) == x.v.stride(3) == 1 and x.k.numel():
        return "the kernel needs k and v with a last stride of 1"
    return None


def attend(x: Inputs, op: _Op | None = None) -> tuple[Tensor, Tensor]:
    """Run the kernel, or an `op` with its schema. Only the small arguments are ever converted."""
    return launcher(x, op)(LayerTensors.of(x), None)


def launcher(
    x: Inputs, op: _Op | None = None
) -> Callable[[LayerTensors, Tensor | None], tuple[Tensor, Tensor]]:
    """For the calls that differ from `x` only in those tensors. An `out` must be contiguous."""
    run = op or torch.ops.lapa2_kernels.attend.default
    spans, kv_len = as_int32(x.spans), as_int32(x.kv_len)
    key_mask = None if x.key_mask is None else dense_rows(x.key_mask)
    settings = (
        *(scale_for(x.q, x.scale), x.softcap or 0.0, x.return_share),
        *(as_int32(x.kv_start), as_int32(x.block_table)),
        *(x.shared_prefix, x.shared_rows or x.q.shape[0], contiguous(x.floors)),
    )
    gates, window = (contiguous(x.gate_inputs), contiguous(x.gate_gains)), x.window or 0
    span_q_mask = contiguous(x.span_q_mask)

    def launch(own: LayerTensors, out: Tensor | None) -> tuple[Tensor, Tensor]:
        q, k, v, bias, gain, span_q, sinks, gate_weights, _, _ = own
        return run(
            q, k, v, spans, bias, key_mask, kv_len, sinks, *settings,
            gate_weights, *gates, window, gain, span_q, span_q_mask, out,
        )  # fmt: skip

    return launch
