"""Inputs for the op, and its oracle: one query at a time, in float64."""

import itertools
import math

import torch

from lapa2_ext.ops import attention
from lapa2_ext.ops.inputs import Inputs

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def make_inputs(
    rows=2,
    heads=4,
    kv_heads=2,
    queries=1,
    keys=70,
    size=64,
    spans=((1, 4), (2, 30)),
    dtype=torch.float32,
    per_query=False,
    per_head=False,
    mask=None,
    kv_len=None,
    kv_start=None,
    sinks=False,
    floors=0,
    gates=0,
    gain=None,
    span_q=None,
    block_size=None,
    float8=False,
    seed=0,
    **scalars,
):
    """Keyword arguments for `biased_attention`, with NaN and Inf in every dead slot."""
    torch.manual_seed(seed)
    spans = torch.tensor(spans, dtype=torch.int32).view(1, len(spans), 2)
    axes = [heads, queries] if per_head else [queries] * per_query
    x = {
        "q": (2.5 * torch.randn(rows, heads, queries, size)).to(dtype),  # a peaked softmax
        "k": torch.randn(rows, kv_heads, keys, size).to(dtype),
        "v": torch.randn(rows, kv_heads, keys, size).to(dtype),
        "spans": spans + torch.arange(rows, dtype=torch.int32).view(rows, 1, 1),
        "bias": 6 * torch.rand(rows, *axes, spans.shape[1]) - 1,
        **scalars,
    }
    live = torch.ones(rows, keys, dtype=torch.bool)
    if mask is not None:
        x["key_mask"] = mask(torch.arange(rows)[:, None], torch.arange(keys)).expand(rows, keys)
        live &= x["key_mask"]
    if kv_len is not None:
        x["kv_len"] = torch.tensor(kv_len, dtype=torch.int32)
        live &= torch.arange(keys) < x["kv_len"][:, None]
    if kv_start is not None:
        x["kv_start"] = torch.tensor(kv_start, dtype=torch.int32)
        live &= torch.arange(keys) >= x["kv_start"][:, None]
    if sinks:
        x["sinks"] = torch.linspace(-2, 8, heads).to(dtype)
    if floors:  # some are met, some reached and some run into their limit; some boosts are negative
        random = 0.1 + 0.8 * torch.rand(rows, queries, floors, 3)
        x["floors"] = random * torch.tensor([1, 5, 3]) - torch.tensor([0, 0, 1])
        x["floors"][-1, 0, 0, 2] = 0  # it is off
    if gates:
        x["gate_weights"] = 0.1 * torch.randn(heads, gates, size + 2)
        x["gate_inputs"] = 3 * torch.randn(rows, queries, 2)
        x["gate_gains"] = torch.rand(rows, queries, gates, spans.shape[1]) - 0.5
    if gain is not None:  # the axes between rows and spans
        x["gain"] = 1.5 * torch.rand(rows, *gain, spans.shape[1]) - 0.2
    if span_q is not None:  # True, or the spans that it serves
        x["span_q"] = (2.5 * torch.randn(rows, heads, queries, size)).to(dtype)
    if isinstance(span_q, list):
        x["span_q_mask"] = torch.tensor([[s in span_q for s in range(spans.shape[1])]] * rows)
        x["span_q_mask"][1::2, 0] ^= True
    if shared := x.get("shared_prefix"):
        first = torch.arange(rows) // x.get("shared_rows", rows) * x.get("shared_rows", rows)
        live[:, :shared] = x["key_mask"][:, :shared] if mask else True
        for name in "kv":
            x[name][:, :, :shared] = x[name][first, :, :shared]
    for name in "kv":
        x[name].transpose(1, 2)[~live] = torch.tensor([math.nan, math.inf] * size)[:size].to(dtype)
    x = paged(x, block_size) if block_size else x
    if float8:
        x["k"], x["v"] = torch.cat([x["k"], x["v"]], dim=3).to(torch.float8_e4m3fn).chunk(2, dim=3)
        x |= {"k_scale": torch.linspace(0.6, 1.1, kv_heads), "v_scale": torch.tensor(0.7)}
    return x


def paged(x, block_size):
    """As vLLM has it: keys and values side by side. The blocks lie in a random order, among NaN."""
    rows, _, keys, size = x["k"].shape
    both = torch.cat([x["k"], x["v"]], dim=3).unflatten(2, (-1, block_size)).transpose(1, 2)
    pool = both.new_full((rows * both.shape[1] + 2, *both.shape[2:]), math.nan)
    table = torch.randperm(len(pool))[2:].view(rows, -1)
    pool[table] = both
    lengths = x.get("kv_len", torch.full((rows,), keys, dtype=torch.int32))
    cache = {"k": pool[..., :size], "v": pool[..., size:], "block_table": table.int()}
    return x | cache | {"kv_len": lengths}


def attend(x, backend="auto"):
    """Through the public function, unless the case has arguments that only the op has."""
    if x.keys() & {"floors", "gate_weights", "window"}:
        return attention.call_op(Inputs(**x, return_share=True, backend=backend))
    return attention.biased_attention(**x, return_share=True, backend=backend)


def moved(x, device):
    there = {name: v.to(device) if torch.is_tensor(v) else v for name, v in x.items()}
    if "block_table" in x and device != "cpu":  # `to` has pulled the keys and values apart
        there["k"], there["v"] = torch.cat([there["k"], there["v"]], dim=3).chunk(2, dim=3)
    return there


def _visible(x, row, later):
    """The positions that a query sees, where each lies in k, and the query's own position."""
    if "block_table" in x:
        blocks = x["block_table"][row].tolist()
        slots = [(block, offset) for block in blocks for offset in range(x["k"].shape[2])]
    else:
        slots = [(row, key) for key in range(x["k"].shape[2])]
    own = (min(int(x["kv_len"][row]), len(slots)) if "kv_len" in x else len(slots)) - 1 - later
    allowed = x["key_mask"][row].tolist() if "key_mask" in x else [True] * len(slots)
    first = max(int(x["kv_start"][row]), 0) if "kv_start" in x else 0
    first = max(first, own + 1 - x.get("window", own + 1))
    seen = [j for j in range(first, own + 1) if allowed[j] and 0 <= slots[j][0] < len(x["k"])]
    return seen, [slots[j] for j in seen], own


def _queries(x):
    """Each query's row, its two indices in q, and how many of its row's queries follow it."""
    rows, _, count, _ = x["q"].shape
    if "query_start" not in x:
        return [(r, r, i, count - 1 - i) for r in range(rows) for i in range(count)]
    edges = enumerate(itertools.pairwise(x["query_start"].tolist()))
    return [(r, 0, i, stop - 1 - i) for r, (start, stop) in edges for i in range(start, stop)]


def _softmax(logits, members, biases, sinks):
    logits = logits.clone()
    for s, inside in enumerate(members):
        logits[:, inside] += biases[:, s, None]
    total = logits.logsumexp(-1)
    total = total if sinks is None else torch.logaddexp(total, sinks.double())
    return (logits - total[:, None]).exp()


def oracle(x):
    x = moved(x, "cpu")
    q, k, v = (x[name].double() for name in "qkv")
    k, v = (
        t * torch.as_tensor(x.get(f"{s}_scale", 1)).view(-1, 1, 1) for t, s in ((k, "k"), (v, "v"))
    )
    (_, heads, _, size), n = q.shape, x["spans"].shape[1]
    out = torch.zeros(*q.shape[:3], v.shape[3], dtype=torch.float64)
    share = torch.zeros(*q.shape[:3], n, dtype=torch.float64)
    for row, slab, query, later in _queries(x):
        seen, slots, own = _visible(x, row, later)
        if not seen:
            continue
        blocks, offsets = map(list, zip(*slots, strict=True))
        keys, values = (
            t[blocks, :, offsets].transpose(0, 1).repeat_interleave(heads // t.shape[1], 0)
            for t in (k, v)
        )
        members = [
            [i for i, j in enumerate(seen) if a <= j < b] for a, b in x["spans"][row].tolist()
        ]
        logits = (keys * q[slab, :, query, None]).sum(-1)
        for s, inside in enumerate(members * ("span_q" in x)):
            if "span_q_mask" not in x or x["span_q_mask"][row, s]:
                logits[:, inside] = (keys[:, inside] * x["span_q"][slab, :, query, None]).sum(-1)
        logits *= x.get("scale", size**-0.5)
        if "softcap" in x:
            logits = torch.tanh(logits / x["softcap"]) * x["softcap"]
        biases, gains = (
            (t[slab, ..., query, :] if t.dim() > 2 else t[row]).double().expand(heads, n).clone()
            for t in (x["bias"], x.get("gain", torch.ones_like(x["bias"])))
        )
        if "gate_weights" in x:
            value = values[:, -1] * (seen[-1] == own)
            value = value / (value.square().mean(-1, keepdim=True) + 1e-6).sqrt()
            features = torch.cat([value, x["gate_inputs"][slab, query].expand(heads, -1)], dim=1)
            gates = (x["gate_weights"] * features[:, None]).sum(-1)
            biases += gates @ x["gate_gains"][slab, query].double()
        weights = _softmax(logits, members, biases, x.get("sinks"))
        if "floors" in x:
            for s, (floor, most, boost) in enumerate(x["floors"][slab, query].tolist()):
                biases[:, s] += boost * (floor / weights[:, members[s]].sum(-1)).log().clamp(
                    0, most
                )
            weights = _softmax(logits, members, biases, x.get("sinks"))
        for s, inside in enumerate(members):
            share[slab, :, query, s] = weights[:, inside].sum(-1)
            values[:, inside] *= gains[:, s, None, None]
        out[slab, :, query] = (weights[..., None] * values).sum(1)
    return out, share


def assert_matches_oracle(result, x):
    """`assert_close` fails on a NaN on either side."""
    (out, share), (expected_out, expected_share) = result, oracle(x)
    assert (out.dtype, share.dtype) == (x["q"].dtype, torch.float32)
    torch.testing.assert_close(out.cpu().double(), expected_out, atol=TOLERANCES[out.dtype], rtol=0)
    torch.testing.assert_close(share.cpu().double(), expected_share, atol=2e-5, rtol=0)
