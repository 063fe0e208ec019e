"""Which calibrated heads belong to the model that vLLM serves. Its own weights are fused and
sharded, so they are compared in the checkpoint."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor

from lapa2_ext.control.heads import Heads
from lapa2_ext.hf import head_files, origins
from lapa2_ext.serving import plugin


def heads_of(config: Any) -> Heads | None:
    """For a VllmConfig: those that the server was given, or else any that ship for its model."""
    path, model = config.additional_config[plugin.NAME]["heads"], config.model_config
    for heads in [head_files.load_heads(path)] if path else head_files.shipped():
        if head_files.fit(model.hf_text_config, heads):
            samples = _samples(config, heads.origin.weights)
            if origins.agree(samples, heads.origin):
                return heads
    if path:
        raise ValueError(
            f"the file {path} was trained on {heads.origin.name or 'another model'}, and "
            f"{model.model} has other weights, or none in safetensors files"
        )
    return None


def _samples(config: Any, names: Collection[str]) -> dict[str, Tensor]:
    folder, samples = Path(name := config.model_config.model), {}
    if not folder.is_dir():
        where = {
            "revision": config.model_config.revision,
            "cache_dir": config.load_config.download_dir,
        }
        folder = Path(snapshot_download(name, allow_patterns="model*.safetensors", **where))
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in {*file.keys()}.intersection(names):
                weight = file.get_slice(name)
                samples[name] = origins.sample_of(weight, weight.get_shape()[0])
    return samples
