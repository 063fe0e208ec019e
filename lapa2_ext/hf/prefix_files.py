"""Soft prefixes on disk: our own files, and PEFT's adapters. docs/prefixes.md has the format."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from lapa2_ext.control.soft import Origin, SoftPrefix
from lapa2_ext.records.tensors import Format, interpreting, read_safetensors

_FORMAT = Format("lapa2 soft prefixes", version=1)
_PEFT_CONFIG, _PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def save_prefixes(path: Path, prefixes: Sequence[SoftPrefix]) -> None:
    first = prefixes[0]
    tensors = {
        f"{part}.{layer}": torch.stack(
            [getattr(prefix, part)[layer] for prefix in prefixes]
        ).float()
        for part in ("keys", "values")
        for layer in range(len(first.keys))
    }
    _FORMAT.write(
        path,
        tensors,
        model=first.origin.name,
        model_weights=first.origin.weights,
        labels=[prefix.label for prefix in prefixes],
        contrastive=first.contrastive,
    )


def load_prefixes(path: str | os.PathLike[str]) -> dict[str, SoftPrefix]:
    """The soft prefixes in a file of `lapa2 train prefix`, by label.

    The folder of a PEFT prefix-tuning adapter gives one, under the folder's name. `generate`
    checks that a prefix belongs to the model.
    """
    path = Path(path)
    if path.name in (_PEFT_CONFIG, _PEFT_WEIGHTS) and path.with_name(_PEFT_CONFIG).exists():
        path = path.parent
    with interpreting(path):
        prefixes = [_read_adapter(path)] if path.is_dir() else _read_ours(path)
    for prefix in prefixes:
        if not all(part.isfinite().all() for part in prefix.keys + prefix.values):
            raise ValueError(f"{path} is damaged: the prefix {prefix.label!r} holds NaN or Inf")
    return {prefix.label: prefix for prefix in prefixes}


def _read_ours(path: Path) -> list[SoftPrefix]:
    tensors, notes = _FORMAT.read(path)
    origin, layers = Origin(notes["model"], notes["model_weights"]), range(len(tensors) // 2)
    return [
        SoftPrefix(
            label,
            origin,
            notes["contrastive"],
            keys=tuple(tensors[f"keys.{layer}"][index] for layer in layers),
            values=tuple(tensors[f"values.{layer}"][index] for layer in layers),
        )
        for index, label in enumerate(notes["labels"])
    ]


def _read_adapter(folder: Path) -> SoftPrefix:
    if not (folder / _PEFT_CONFIG).is_file():
        raise ValueError(f"{folder} is a folder, but not a PEFT adapter: it has no {_PEFT_CONFIG}")
    config = json.loads((folder / _PEFT_CONFIG).read_bytes())
    if config["peft_type"] != "PREFIX_TUNING":
        raise ValueError(f"{folder} is a {config['peft_type']} adapter, not a prefix-tuning one")
    if not (folder / _PEFT_WEIGHTS).is_file():
        raise ValueError(
            f"{folder} has no {_PEFT_WEIGHTS}, and a pickled .bin is never loaded; "
            "save the adapter again with a current PEFT"
        )
    table = read_safetensors(folder / _PEFT_WEIGHTS)[0]["prompt_embeddings"]
    shape = (config["num_virtual_tokens"], config["num_layers"], 2, config["num_attention_heads"])
    keys, values = table.view(*shape, -1).permute(2, 1, 3, 0, 4)
    origin = Origin(config.get("base_model_name_or_path") or "", weights={})
    name = folder.resolve().name
    return SoftPrefix(name, origin, False, tuple(keys), tuple(values), after_start=False)
