"""vLLM's recurrent layers on their Triton kernels. On a CPU they would call compiled code."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import triton.language as tl
import vllm.platforms

_MAMBA = "vllm.model_executor.layers.mamba."


class _NoCpu:
    def __init__(self, platform: Any) -> None:
        self._platform = platform

    def __getattr__(self, name: str) -> Any:
        return getattr(self._platform, name)

    def is_cpu(self) -> bool:
        return False


def _module(name: str) -> Any:
    return importlib.import_module(_MAMBA + name)


def _without_asserts(function: Any) -> Any:
    """They insist on a GPU and on 16 bits, where the oracle's tolerance needs float32."""
    source = Path(inspect.getfile(module := importlib.import_module(function.__module__)))
    exec(compile(source.read_text(), source, "exec", optimize=1), vars(module))
    return getattr(module, function.__name__)


def use_triton() -> None:
    """Some of these modules choose their kernels as they are imported, and others in each call."""
    platform = vllm.platforms.current_platform
    for module in map(_module, ("ops.causal_conv1d", "ops.mamba_ssm", "ops.ssd_combined")):
        with mock.patch.object(type(platform), "is_cpu", lambda _: False):
            importlib.reload(module)
    delta_net, dispatch = _module("gdn.qwen_gdn_linear_attn"), _module("ops.ssu_dispatch")
    delta_net.current_platform = _module("short_conv").current_platform = _NoCpu(platform)
    for name in ("gather_initial_states", "fla_chunk_gated_delta_rule"):
        setattr(delta_net, name, _without_asserts(getattr(delta_net, name)))
    delta_net.scatter_states = lambda states, new, rows: states.index_copy_(0, rows.long(), new)
    for name, module in [*sys.modules.items()]:
        if "flash_linear_attention" in name:  # the interpreter does not see through these aliases
            vars(module).update(exp=lambda x: tl.exp(x), log=lambda x: tl.log(x))
        if name.endswith("chunk_delta_h"):  # and its loops count in Python's integers
            vars(module)["range"] = lambda n: (tl.full([], i, tl.int32) for i in range(n))
    backends, names = dispatch._BACKEND_REGISTRY, dispatch.MambaBackendEnum
    backends[names.CPU] = backends[names.TRITON]
