"""Every backend against the float64 oracle, over one list of cases."""

import math

import pytest
import torch
from support.attention import TOLERANCES, assert_matches_oracle, make_inputs, moved

from lapa2_ext import biased_attention
from lapa2_ext.ops import kernels
from lapa2_ext.ops.inputs import Inputs

CASES = {
    "plain": {},
    "long": {"keys": 1100, "rows": 1, "spans": ((0, 5), (250, 600))},
    "one key": {"keys": 1},
    "no keys": {"keys": 0},
    "no rows": {"rows": 0},
    "length 1 of many": {"keys": 2048, "kv_len": [1, 1]},
    "padding over whole splits": {"keys": 1024, "mask": lambda row, key: key >= 800 + row},
    "holes and a tail": {"mask": lambda row, key: (7 * key + row) % 5 > 1, "kv_len": [41, 66]},
    "empty rows": {"rows": 3, "mask": lambda row, key: row != 2, "kv_len": [0, 70, 70]},
    "an empty row with sinks": {"kv_len": [0, 70], "sinks": True},
    "lengths out of range": {"kv_len": [-3, 1000]},
    "no span": {"spans": ()},
    "four odd spans": {"spans": ((-5, 3), (9, 9), (30, 20), (60, 2**31 - 2))},
    "scale, softcap and sinks": {"scale": 0.2, "softcap": 3.0, "sinks": True},
    "several queries": {"queries": 5, "kv_len": [70, 3], "mask": lambda row, key: key != 1},
    "a bias for each query": {"queries": 19, "per_query": True, "keys": 19},
    "a bias for each head": {"heads": 6, "queries": 7, "per_head": True},
    "eight spans": {
        "spans": ((0, 3), (2, 40), (15, 17), (16, 32), (31, 33), (50, 66), (60, 61), (1, 69)),
        "per_head": True,
    },
    **{f"size {size}": {"size": size} for size in (1, 7, 40, 72, 80, 96, 112, 128, 256)},
    **{f"group {n}": {"heads": n, "kv_heads": 1} for n in (1, 3, 4, 5, 6, 7, 8, 16, 17, 71)},
}


class Backend:
    def __init__(self, request):
        self.name = request.param
        self.device = "cuda" if self.name == "cuda" else "cpu"
        self.op = request.getfixturevalue("emulated_op") if self.name == "emulated" else None

    def __call__(self, x):
        x = moved(x, self.device)
        if self.op:
            return kernels.attend(Inputs(**x, return_share=True), self.op)
        return biased_attention(**x, return_share=True, backend=self.name)


@pytest.fixture(params=["torch", "cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return Backend(request)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_matches_the_oracle(backend, case, dtype):
    x = make_inputs(dtype=dtype, **CASES[case])
    assert_matches_oracle(backend(x), x)


VIEWS = {
    "transposed": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced": lambda t: torch.nn.functional.pad(t, (8, 8, 3, 2), value=math.nan)[..., 3:-2, 8:-8],
    "misaligned": lambda t: torch.nn.functional.pad(t, (1, 2), value=math.nan)[..., 1:-2],
    "broadcast": lambda t: t[:1].expand_as(t),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_views(backend, view, dtype):
    x = moved(make_inputs(dtype=dtype, queries=2), backend.device)
    x |= {name: VIEWS[view](x[name]) for name in "qkv"}
    assert_matches_oracle(backend(x), x)


def test_small_arguments_may_be_strided_or_wide(backend):
    x = make_inputs(mask=lambda row, key: key > row, kv_len=[50, 60], sinks=True)
    x = moved(x, backend.device)
    x["spans"] = x["spans"].long().flip(1).mT.contiguous().mT
    x["spans"][0, 0, 1] = 2**40
    x["kv_len"] = x["kv_len"].long()
    for name in ("q", "bias", "key_mask", "sinks"):
        x[name] = x[name].repeat_interleave(2, dim=-1)[..., ::2]
    assert_matches_oracle(backend(x), x)


def test_logits_near_minus_1e5(backend):
    x = make_inputs(scale=1.0)
    for name, first in (("q", 320), ("k", -320)):  # whole numbers, which float32 holds exactly
        x[name] = x[name].round() * (torch.arange(64) < 3)
        x[name][..., 0] = first
    x["bias"] = x["bias"].round()
    assert_matches_oracle(backend(x), x)


@pytest.mark.parametrize("bias", [-math.inf, -200.0, 60.0])
def test_extreme_biases(backend, bias):
    x = make_inputs()
    x["bias"][:, 0] = bias
    assert_matches_oracle(backend(x), x)


def test_nan_in_a_visible_key_is_not_hidden(backend):
    x = make_inputs()
    x["k"][0, 0, 5, 0] = math.nan
    result = backend(x)
    assert result[0][0, 0].isnan().all()
    assert result[0][1].isfinite().all()
    with pytest.raises(AssertionError):  # and the comparison notices, with NaN on both sides
        assert_matches_oracle(result, x)
