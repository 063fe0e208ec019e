"""Calibrated heads on disk. docs/rules.md has the format."""

import os
from pathlib import Path

from lapa2_ext.control.heads import Heads, Role
from lapa2_ext.control.soft import Origin
from lapa2_ext.hf import models, origins
from lapa2_ext.hf.models import Model
from lapa2_ext.records.tensors import Format, interpreting

HeadsFile = str | os.PathLike[str]

_FORMAT = Format("lapa2 calibrated heads", version=1)


def save_heads(path: Path, heads: Heads) -> None:
    origin = heads.origin
    tensors = {"weights": heads.weights.half()}
    _FORMAT.write(path, tensors, model=origin.name, model_weights=origin.weights)


def load_heads(path: HeadsFile) -> Heads:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"heads must be the path of a file from `lapa2 calibrate`, not {path!r}")
    tensors, notes = _FORMAT.read(Path(path))
    with interpreting(Path(path)):
        weights = tensors["weights"].float()
        if weights.dim() != 4 or weights.shape[2] != len(Role) or not weights.isfinite().all():
            raise ArithmeticError("its weights have the wrong shape, or hold NaN or Inf")
        return Heads(Origin(notes["model"], notes["model_weights"]), weights)


def heads_for(model: Model, path: HeadsFile | None) -> Heads | None:
    """Those in the file, if they are this model's."""
    if path is None:
        return None
    config, heads = models.text_config(model), load_heads(path)
    origins.require_origin(model, heads.origin, f"the file {path}", fit(config, heads))
    return heads


def fit(config: object, heads: Heads) -> bool:
    shape = (getattr(config, name, None) for name in ("num_hidden_layers", "num_attention_heads"))
    return heads.weights.shape[:2] == tuple(shape)
