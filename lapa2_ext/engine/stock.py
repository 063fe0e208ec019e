"""Decoding with transformers' own loop, for the searches and models that ours does not cover."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from lapa2_ext.attention.layers import Layers
from lapa2_ext.engine.options import for_batch, max_new_tokens, with_constraint
from lapa2_ext.engine.sequence import Sequence, left_padded
from lapa2_ext.hf import call, models, support
from lapa2_ext.hf.models import Model


def decode(
    model: Model, tokenizer: PreTrainedTokenizerBase, layers: Layers, sequences: list[Sequence]
) -> None:
    """Finishes some samples of one prompt, or all those of several, from one random stream."""
    prompts, device = [*{x.seed.prompt: x for x in sequences}.values()], models.device_of(model)
    setting = functools.partial(models.generation_setting, model, sequences[0].options)
    samples = len(sequences) // len(prompts)
    options = for_batch(tokenizer, prompts, max(setting("num_beams") or 1, samples))
    options |= {"num_return_sequences": samples}
    requests = [x.group.requests[0] for x in prompts]
    ids, mask = left_padded([request.ids for request in requests], device)
    for constraint in sequences[0].constraints:
        options = with_constraint(options, constraint, ids.shape[1])
    inputs = {"input_ids": ids, "attention_mask": mask.long(), "tokenizer": tokenizer}
    generate = functools.partial(model.generate, **inputs | options)
    seed = int(np.random.default_rng([*sequences[0].seed]).integers(2**63))
    with support.taking_turns(model), _seeded(seed, device):
        out = call.run_stock(model, requests, layers, (ids, mask), options, generate)
    new = getattr(out, "sequences", out)[:, ids.shape[1] :].tolist()
    ends, most = (
        {*models.token_list(setting("eos_token_id"))},
        max_new_tokens(options, ids.shape[1]),
    )
    for sequence, tokens in zip(sequences, new, strict=True):
        is_cut = ends.isdisjoint(tokens) and (len(tokens) == most or setting("max_time"))
        sequence.tokens, sequence.finish_reason = tokens, "length" if is_cut else "stop"


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng(
        [] if on_cpu else None, device_type="cuda" if on_cpu else device.type
    ):
        (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(seed)
        yield
