"""Telling whether something that was trained on a model belongs to this one."""

import warnings
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from lapa2_ext.control.soft import Origin
from lapa2_ext.hf import models
from lapa2_ext.hf.models import Model

_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_REMEMBERED = "_lapa2_weight_samples"


def origin_of(model: Model) -> Origin:
    samples = _weight_samples(model)
    names = list(samples)[:: max(len(samples) // 8, 1)]
    return Origin(models.base_of(model).name_or_path, {n: samples[n].tolist() for n in names})


def remember_weights(model: Model) -> None:
    """Before they are quantised."""
    samples = {name: x.clone() for name, x in _weight_samples(model).items()}
    setattr(models.base_of(model), _REMEMBERED, samples)


def sample_of(matrix: Any, rows: int) -> Tensor:
    """`matrix` is a tensor, or a slice of a safetensors file."""
    sample: Tensor = matrix[rows // 2, :16]
    return sample


def agree(samples: dict[str, Tensor], origin: Origin) -> bool | None:
    """None if no weight can be compared. The tolerance admits the model in another precision."""
    pairs = [
        (samples[name].float().cpu(), torch.tensor(origin.weights[name], device="cpu"))
        for name in samples.keys() & origin.weights.keys()
    ]
    same = (a.shape == b.shape and a.allclose(b, rtol=2**-7, atol=1e-6) for a, b in pairs)
    return all(same) if pairs else None


def require_origin(model: Model, origin: Origin, what: str, shapes_fit: bool) -> None:
    name = models.base_of(model).name_or_path
    message = f"{what} was trained on {origin.name or 'another model'}, not on {name or 'this one'}"
    if not shapes_fit:
        raise ValueError(f"{message}: their layers or heads differ")
    if agree(_weight_samples(model), origin) is False:
        raise ValueError(f"{message}: their weights differ")
    if not origin.weights and PurePath(origin.name).name != PurePath(name).name:
        warnings.warn(f"{message}, if their names can be trusted", stacklevel=2)


def _weight_samples(model: Model) -> dict[str, Tensor]:
    """Weights tell a model better than its name: it may be a local copy, or a fine-tuned twin."""
    base = models.base_of(model)
    matrices = {"embeddings": base.get_input_embeddings().weight, **dict(base.named_parameters())}
    return getattr(base, _REMEMBERED, {}) | {
        name: sample_of(weight.detach(), len(weight))
        for name, weight in matrices.items()
        if weight.dim() == 2 and _is_plain(weight)
    }


def _is_plain(weight: Tensor) -> bool:
    """A quantised weight has a class of its own, or a dtype."""
    is_tensor = type(weight) in (Tensor, torch.nn.Parameter)
    return is_tensor and weight.dtype in _PLAIN_DTYPES and not weight.is_meta
