"""Inputs for the op, and its oracle: one query at a time, in float64."""

import math

import torch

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
    sinks=False,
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
    if sinks:
        x["sinks"] = torch.linspace(-2, 8, heads).to(dtype)
    for name in "kv":
        x[name].transpose(1, 2)[~live] = torch.tensor([math.nan, math.inf] * size)[:size].to(dtype)
    return x


def moved(x, device):
    return {name: v.to(device) if torch.is_tensor(v) else v for name, v in x.items()}


def oracle(x):
    x = moved(x, "cpu")
    q, k, v = (x[name].double() for name in "qkv")
    rows, heads, queries, size = q.shape
    out = torch.zeros(rows, heads, queries, v.shape[3], dtype=torch.float64)
    share = torch.zeros(rows, heads, queries, x["spans"].shape[1], dtype=torch.float64)
    for row in range(rows):
        length = min(int(x["kv_len"][row]), k.shape[2]) if "kv_len" in x else k.shape[2]
        allowed = x["key_mask"][row].tolist() if "key_mask" in x else [True] * length
        for query in range(queries):
            seen = [j for j in range(length - queries + query + 1) if allowed[j]]
            if not seen:
                continue
            keys, values = (
                t[row][:, seen].repeat_interleave(heads // len(t[row]), 0) for t in (k, v)
            )
            logits = (keys * q[row, :, query, None]).sum(-1) * x.get("scale", size**-0.5)
            if "softcap" in x:
                logits = torch.tanh(logits / x["softcap"]) * x["softcap"]
            members = [
                [i for i, j in enumerate(seen) if a <= j < b] for a, b in x["spans"][row].tolist()
            ]
            biases = x["bias"][row, ..., query, :] if x["bias"].dim() > 2 else x["bias"][row]
            for s, inside in enumerate(members):
                logits[:, inside] += biases[..., s, None]
            total = logits.logsumexp(-1)
            if "sinks" in x:
                total = torch.logaddexp(total, x["sinks"].double())
            weights = (logits - total[:, None]).exp()
            out[row, :, query] = (weights[..., None] * values).sum(1)
            for s, inside in enumerate(members):
                share[row, :, query, s] = weights[:, inside].sum(-1)
    return out, share


def assert_matches_oracle(result, x):
    """`assert_close` fails on a NaN on either side."""
    (out, share), (expected_out, expected_share) = result, oracle(x)
    assert (out.dtype, share.dtype) == (x["q"].dtype, torch.float32)
    torch.testing.assert_close(out.cpu().double(), expected_out, atol=TOLERANCES[out.dtype], rtol=0)
    torch.testing.assert_close(share.cpu().double(), expected_share, atol=2e-5, rtol=0)
