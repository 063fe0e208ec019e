"""A second model over the same weights."""

import copy
import functools
import types
from typing import Any

from torch import nn
from transformers import GenerationConfig, PreTrainedConfig

from lapa2_ext import overrides
from lapa2_ext.hf.models import Model

_COPIED = (nn.Module, PreTrainedConfig, GenerationConfig, dict, list, set, functools.partial)


def twin_of(model: Model) -> Model:
    """Its modules and configs are its own, so it can be patched while the original runs. Tensors
    and hooks are shared, and our patches on the original are left behind."""
    with overrides.lock:
        modules = {id(module): module for module in model.modules()}
        shared: dict[int, Any] = {}
        for value in (x for module in modules.values() for x in [*vars(module).values()]):
            for part in (value, *(value.values() if isinstance(value, dict) else ())):
                is_bound = isinstance(part, types.MethodType) and id(part.__self__) in modules
                if not (is_bound or isinstance(part, _COPIED)) or isinstance(
                    part, overrides.Override
                ):
                    shared[id(part)] = part
        twin = copy.deepcopy(model, shared)
        for module in twin.modules():
            vars(module).pop("_compiled_call", None)  # it runs the original's modules
            for name, value in [*vars(module).items()]:
                if isinstance(value, overrides.Override):
                    del vars(module)[name]
                    if value.hidden is not None:
                        vars(module)[name] = copy.deepcopy(value.hidden, shared)
        return twin
