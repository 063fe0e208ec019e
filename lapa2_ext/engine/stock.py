"""Decoding with transformers' own loop, for the searches and models that ours does not cover."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from lapa2_ext.engine.batch import Batch
from lapa2_ext.hf import call, kept_cache, models, support
from lapa2_ext.hf.models import Model


def decode(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    batch: Batch,
    stream: Sequence[int],
    options: dict[str, Any],
) -> list[list[int]]:
    """The new tokens of each sample, padded with end tokens. All rows share one random `stream`."""
    width = batch.ids.shape[1]
    steering, virtual = support.masking_padding(model), models.virtual_tokens(model)
    real = torch.nn.functional.pad(batch.real, (virtual, 0), value=True)
    contents = kept_cache.Contents.of(model, batch.requests, batch.table.layers, real, batch.ids)
    kept_cache.make_current(model, options, contents)
    if batch.table.schedules:
        steering = call.running(model, call.GenerateCall(model, batch.table, width, options))
    with (
        steering,
        _seeded(int(np.random.default_rng(list(stream)).integers(2**63)), models.device_of(model)),
    ):
        out = model.generate(
            input_ids=batch.ids,
            attention_mask=batch.real.long(),
            **{"tokenizer": tokenizer, **options},
        )
    kept_cache.leave_note(model, options, out, contents)
    new: list[list[int]] = getattr(out, "sequences", out)[:, width:].tolist()
    return new


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng(
        [] if on_cpu else None, device_type="cuda" if on_cpu else device.type
    ):
        (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(seed)
        yield
