"""`quantize`: 8-bit weights for a model on a CPU."""

import ctypes
from typing import Any, NoReturn

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lapa2_ext.hf import models, origins
from lapa2_ext.hf.models import Model
from lapa2_ext.ops import kernels
from lapa2_ext.ops.int8 import BLOCK, Int8Weight, refuse


def quantize(model: Model) -> Model:
    """Give the model's linear layers and token embeddings 8-bit weights, in place, and return it.

    It then decodes faster on a CPU, and those weights take 27% of their bytes in float32. All else
    keeps the model's dtype. It can no longer be trained, saved or moved to a GPU.
    """
    base = models.base_of(model)
    for name, weight in base.named_parameters():
        if not weight.is_cpu:
            raise ValueError(f"int8 runs only on a CPU, but {name} is on {weight.device}")
    embeddings = base.get_input_embeddings()
    layers = [x for x in base.modules() if _takes_int8(x, x is embeddings)]
    if not layers and not is_quantized(model):
        raise ValueError(
            f"{type(base).__name__} has nothing for int8: that takes linear layers in float32, "
            f"float16 or bfloat16, with at least {BLOCK} inputs and outputs"
        )
    origins.remember_weights(model)
    converted: dict[int, nn.Parameter] = {}  # by the original's id, so that tied weights stay tied
    with torch.inference_mode(False):
        for layer, key in [(layer, id(layer.weight)) for layer in layers]:
            if key not in converted:
                weight = Int8Weight.of(layer.weight, isinstance(layer, Conv1D))
                converted[key] = nn.Parameter(weight, requires_grad=False)
            layer.weight = converted[key]
        # As long as one weight lies in the checkpoint's file, all of that file stays in memory.
        for weight in base.parameters():
            if type(weight) is nn.Parameter and weight.dim() < 3:
                weight.data = weight.data.clone()
    base.save_pretrained = _refuse_saving
    getattr(ctypes.pythonapi, "malloc_trim", int)(0)  # glibc would keep what was freed
    return model


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(weight, Int8Weight) for weight in model.parameters())


def precision_of(model: Model) -> str:
    """As `--dtype` names it."""
    return "int8" if is_quantized(model) else str(model.dtype).removeprefix("torch.")


def _takes_int8(layer: Any, is_embeddings: bool) -> bool:
    """A layer with a `forward` of its own may use its weight in any way."""
    is_linear = type(layer).forward in (nn.Linear.forward, Conv1D.forward)
    if not (is_linear or (is_embeddings and isinstance(layer, nn.Embedding))):
        return False
    weight = layer.weight
    is_plain = type(weight) is nn.Parameter and weight.dtype in kernels.DTYPES
    return is_plain and min(weight.shape) >= BLOCK


def _refuse_saving(*args: object, **kwargs: object) -> NoReturn:
    refuse("be saved")
