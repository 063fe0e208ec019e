"""The oracles for rules. That for `RuleBias`, heads and guidance is the stock eager model on one
row, in one pass that holds the tokens and then their shadows, under masks built by hand."""

import copy
import math
import runpy
import sys
from unittest import mock

import torch

from lapa2_ext.control.heads import Heads
from lapa2_ext.hf import origins
from lapa2_ext.hf.head_files import save_heads
from lapa2_ext.hf.models import attention_layers
from support.chats import NAMES
from support.docs import ROOT

RULE, HISTORY, QUESTION = range(3)
_EAGER = runpy.run_path(ROOT / "benchmarks/eager_default.py")
Chat = _EAGER["Chat"]


def layout_of(prompt, boost):
    """Of a chat of letters: the rule is A to B, earlier turns C to F, and the question G to H."""

    a, b, c, g = (prompt.index(x) if x in prompt else 0 for x in map(NAMES.index, "ABCG"))
    return Chat([range(a, b + 1)], g - c if NAMES.index("F") in prompt else 0, boost)


@torch.no_grad()
def default_log_p(model, prompt, new, layout):
    """[new tokens, vocabulary], under `RuleGain`."""
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    with _EAGER["under_default"](model, prompt, layout, [*attention_layers(model)]):
        logits = model(torch.tensor([prompt + new[:-1]]), use_cache=False).logits
    return logits[0, -len(new) :].log_softmax(1)


def random_heads(model, path):
    """Saves them, and returns the weights."""
    size = model.config.hidden_size // model.config.num_attention_heads
    shape = model.config.num_hidden_layers, model.config.num_attention_heads, 3, size + 2
    weights = torch.randn(shape, generator=torch.Generator().manual_seed(1)).half().float() / 2
    save_heads(path, Heads(origins.origin_of(model), weights))
    return weights


@torch.no_grad()
def expected_log_p(model, prompt, new, spans, weights=None, guidance=0):
    """[new tokens, vocabulary]. Each span is (start, stop, role, boost)."""
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    config, family = model.config, sys.modules[type(model).__module__]
    eager, tokens = family.eager_attention_forward, prompt + new[:-1]
    places = [*range(len(tokens)), *range(len(prompt) - 1, len(tokens))]

    def attention(module, query, key, value, _, *args, **kwargs):
        kinds, layer = getattr(config, "layer_types", None), module.layer_idx
        slides = kinds is None or kinds[layer] == "sliding_attention"
        window = (getattr(config, "sliding_window", None) if slides else None) or len(tokens)
        mask = torch.full((query.shape[1], len(places), len(places)), -math.inf)
        for row, place in enumerate(places):
            mask[:, row, max(place - window + 1, 0) : place + 1] = 0
            for start, stop, role, boost in spans:
                if row >= len(tokens):
                    mask[:, row, start:stop] -= 1e4 * (role == RULE)
                elif place >= stop:
                    bias = 0.5 * math.log(min((place + 1) / (stop - start), 16)) * (role == RULE)
                    if weights is not None:
                        own = value[0, :, row].repeat_interleave(len(mask) // value.shape[1], 0)
                        own = own / (own.square().mean(1, keepdim=True) + 1e-6).sqrt()
                        table, chooses = weights[layer, :, role], place >= len(prompt) - 1
                        bias += (table[:, :-2] * own).sum(1) + table[:, -1 if chooses else -2]
                    mask[:, row, start:stop] += boost * torch.as_tensor(bias)[..., None]
        return eager(module, query, key, value, mask[None], *args, **kwargs)

    ids = torch.tensor([[tokens[place] for place in places]])
    with mock.patch.object(family, "eager_attention_forward", attention):
        logits = model(ids, position_ids=torch.tensor([places]), use_cache=False).logits[0]
    seeing, masked_logits = logits[-2 * len(new) :].log_softmax(1).chunk(2)
    rows = []
    for log_p, gain in zip(seeing, seeing - masked_logits, strict=True):
        plausible = log_p.exp() >= 0.05 * log_p.exp().max()
        gain[~plausible] = gain[~plausible].clamp(max=gain[plausible].min())
        rows.append(log_p + guidance * gain)
    return torch.stack(rows).log_softmax(1)
