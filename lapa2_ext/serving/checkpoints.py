"""What we read of the checkpoint that vLLM serves: its tokenizer, and whether calibrated heads are
its own. vLLM's weights are fused and sharded, so they are compared in the checkpoint."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lapa2_ext.control.heads import Heads
from lapa2_ext.hf import head_files, loading, origins
from lapa2_ext.serving import plugin


def tokenizer_of(config: Any) -> PreTrainedTokenizerBase:
    model = config.model_config
    return loading.tokenizer_named(
        model.tokenizer,
        revision=model.tokenizer_revision,
        trust_remote_code=model.trust_remote_code,
    )


def heads_of(config: Any) -> Heads | None:
    """For a VllmConfig: those that the server was given."""
    if not (path := config.additional_config[plugin.NAME]["heads"]):
        return None
    heads, model = head_files.load_heads(path), config.model_config
    fits = head_files.fit(model.hf_text_config, heads)
    if not (fits and origins.agree(_samples(config, heads.origin.weights), heads.origin)):
        raise ValueError(
            f"the file {path} was trained on {heads.origin.name or 'another model'}, and "
            f"{model.model} has other weights, or none in safetensors files"
        )
    return heads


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
