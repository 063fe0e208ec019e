"""The span table of requests in a transformers model, which is probed for its layers' rotations."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence

import torch

from lapa2_ext.attention.layers import Layers
from lapa2_ext.attention.rotation import PROBE_POSITIONS, Rotation, frequencies_in, rotations_from
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.hf import models, patches
from lapa2_ext.hf.context import CONTEXT, ForwardContext, holding
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.trace import Trace
from lapa2_ext.prompts.requests import Request

_known: weakref.WeakKeyDictionary[Model, tuple[torch.device, dict[int, Rotation]]]
_known = weakref.WeakKeyDictionary()


def span_table(
    model: Model, requests: Sequence[Request], attention_mask: torch.Tensor, layers: Layers
) -> SpanTable:
    if any(span.gain and span.gain.shift for request in requests for span in request.spans):
        layers = layers._replace(rotations=rotations_of(model))
    lengths = [request.length for request in requests]
    return SpanTable.of([request.spans for request in requests], attention_mask, layers, lengths)


def rotations_of(model: Model) -> dict[int, Rotation]:
    """The first call for a model on a device takes a pass over two tokens."""
    base = models.base_of(model)
    device = models.device_of(base)
    if base not in _known or _known[base][0] != device:
        decoder = base if models.takes_positions(base) else base.get_decoder()
        is_rotary = models.takes_positions(decoder) and frequencies_in(decoder)
        _known[base] = device, rotations_from(decoder, _probes(decoder)) if is_rotary else {}
    return _known[base][1]


@torch.inference_mode(False)
@torch.no_grad()
def _probes(base: Model) -> dict[int, torch.Tensor]:
    """Two rows hold one token each. It attends only to itself, so its position shows in nothing but
    the rotation."""
    positions = torch.tensor(PROBE_POSITIONS, device=models.device_of(base))[:, None]
    ids = torch.full_like(positions, models.text_config(base).vocab_size // 2)
    attention_mask = torch.ones_like(ids, dtype=torch.bool)
    table = SpanTable.of([(), ()], attention_mask, models.chosen_layers(base, None))
    queries: dict[int, torch.Tensor] = {}
    context = ForwardContext(
        table.metadata(attention_mask.sum(dim=1).int()), Trace(queries=queries), is_probe=True
    )
    inputs = {
        "input_ids": ids,
        "attention_mask": attention_mask,
        "position_ids": positions,
        CONTEXT: context,
    }
    with patches.our_attention(base), holding(context), _without_dropout(base):
        type(base).forward(base, **inputs, use_cache=False)  # past any hooks and compiled code
    return {layer: query[:, :, 0] for layer, query in queries.items()}


@contextlib.contextmanager
def _without_dropout(base: Model) -> Iterator[None]:
    """It would make the two rows differ in more than their rotation."""
    training = [module for module in base.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
