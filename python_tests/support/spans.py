"""The oracle for several spans: the stock eager model on one row, under hand-built masks."""

import copy
import math

import torch

from lapa2_ext import Constant, HeadFloor, LengthAware, ShareFloor, Span


def at(*pairs):
    """As `spans`: one pair of positions for all rows, or one for each."""
    rows = [[Span(positions=pair)] for pair in pairs]
    return rows if len(rows) > 1 else rows[0]


def _fixed(schedule, length, size):
    if isinstance(schedule, Constant):
        return schedule.value
    return schedule.alpha * math.log(length / size) if isinstance(schedule, LengthAware) else 0


def _closed(schedule, share, length, size, depth):
    """`share` has one number for each head."""
    if isinstance(schedule, ShareFloor):
        return (math.log(schedule.floor) - share.mean().log()).clamp(min=0)
    if isinstance(schedule, HeadFloor) and 0.5 <= depth < 0.85:
        most = (length / size) ** schedule.alpha
        return (schedule.floor / share).clamp(max=most).clamp(min=1).log()
    return torch.zeros(())


@torch.no_grad()
def expected_logits(model, prompt, new, spans):
    """Those from which each of the `new` tokens is chosen. The spans have positions."""
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    config, tokens = model.config, prompt + new[:-1]
    total = len(tokens)
    biased = [
        (span, query, slice(*span.positions), span.positions[1] - span.positions[0])
        for span in spans
        for query in range(span.positions[1] if span.schedule.prefill else len(prompt), total)
    ]

    def substitute(module, args, kwargs):
        kinds, layer = getattr(config, "layer_types", None), module.layer_idx
        slides = kinds is None or kinds[layer] == "sliding_attention"
        window = (getattr(config, "sliding_window", None) if slides else None) or total
        mask = torch.full((config.num_attention_heads, total, total), -math.inf)
        for query in range(total):
            mask[:, query, max(query - window + 1, 0) : query + 1] = 0
        for span, query, keys, size in biased:
            mask[:, query, keys] += span.boost * _fixed(span.schedule, query + 1, size)
        weights = module.forward(*args, **kwargs | {"attention_mask": mask[None]})[1][0]
        for span, query, keys, size in biased:
            share, depth = weights[:, query, keys].sum(1), layer / config.num_hidden_layers
            bias = span.boost * _closed(span.schedule, share, query + 1, size, depth)
            mask[:, query, keys] += bias.clamp(-60, 60)[..., None]
        return args, kwargs | {"attention_mask": mask[None]}

    for module in model.modules():
        if type(module).__name__.endswith("Attention"):
            module.register_forward_pre_hook(substitute, with_kwargs=True)
    return model(torch.tensor([tokens]), use_cache=False).logits[0, -len(new) :]


def assert_logits(model, logits, prompt, new, spans):
    torch.testing.assert_close(
        logits, expected_logits(model, prompt, new, spans), atol=1e-4, rtol=0
    )
