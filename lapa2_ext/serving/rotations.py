"""Probing vLLM's own model for the rotation of each layer. Its layout of a head's columns need not
be that of transformers."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention

from lapa2_ext.attention.rotation import PROBE_POSITIONS, Rotation, rotations_from
from lapa2_ext.serving import hybrids, plugin

_known: weakref.WeakKeyDictionary[nn.Module, dict[str, Rotation]] = weakref.WeakKeyDictionary()


def attention_layers(config: Any) -> dict[str, Any]:
    layers = config.compilation_config.static_forward_context
    return {name: x for name, x in layers.items() if isinstance(x, Attention)}


def rotations_of(config: Any, device: torch.device) -> dict[str, Rotation]:
    """By the layer's name, for the model that this worker has loaded."""
    attending = attention_layers(config)
    model = plugin.outermost(next(iter(attending.values())))
    if model not in _known:
        _known[model] = rotations_from(model, _probes(config, model, attending, device))
    return _known[model]


@torch.inference_mode()
def _probes(
    config: Any, model: nn.Module, layers: dict[str, Any], device: torch.device
) -> dict[str, Tensor]:
    """With no metadata, our attention gives zeros. So a token's position shows in nothing but the
    rotation."""
    for layer in layers.values():
        layer.impl.probed = []
    positions = torch.tensor(PROBE_POSITIONS, device=device)
    ids = torch.full_like(positions, config.model_config.get_vocab_size() // 2, dtype=torch.int32)
    blocks = map(plugin.parent_of, layers.values()) if config.model_config.is_hybrid else ()
    with (
        set_forward_context(None, config, len(ids), skip_compiled=True),
        hybrids.with_equal_inputs(blocks),
    ):
        model(input_ids=ids, positions=positions, intermediate_tensors=None, inputs_embeds=None)
    probes = {name: vars(layer.impl).pop("probed") for name, layer in layers.items()}
    if missed := [name for name, queries in probes.items() if not queries]:
        raise ValueError(f"lapa2 cannot steer {missed[0]}: a pass over a text does not reach it")
    return {name: queries[0] for name, queries in probes.items()}
