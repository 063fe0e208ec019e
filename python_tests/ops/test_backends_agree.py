"""Every backend against the float64 oracle, over one list of cases."""

import math

import pytest
import torch
from support.attention import TOLERANCES, assert_matches_oracle, attend, make_inputs, moved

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
    "a start": {"rows": 4, "queries": 2, "kv_start": [-3, 17, 69, 500]},
    "a window of a long row": {"keys": 1100, "kv_start": [777, 5], "kv_len": [1000, 700]},
    "a window for each query": {"queries": 20, "window": 33, "kv_len": [70, 40]},
    "paged": {"keys": 96, "block_size": 16, "kv_len": [96, 41]},
    "paged and long": {"keys": 1056, "block_size": 48, "kv_len": [1, 1000], "kv_start": [0, 60]},
    "paged and masked": {"keys": 64, "block_size": 32, "mask": lambda row, key: key % 5 != row},
    "a paged prefill": {"keys": 96, "block_size": 16, "queries": 40, "kv_len": [90, 40]},
    "a shared prefix": {"rows": 5, "keys": 300, "shared_prefix": 270, "heads": 8},
    "nothing but a shared prefix": {"keys": 64, "shared_prefix": 64},
    "a prefix for each three rows": {
        **{"rows": 6, "queries": 2, "keys": 128, "shared_prefix": 90, "shared_rows": 3},
        **{"kv_len": [0, 128, 91, 50, 100, 128], "kv_start": [0, 0, 20, 3, 95, 0]},
        "mask": lambda row, key: (key != 5 + row // 3) & (key != 100 + row),
    },
    "floors": {"floors": 2, "spans": ((1, 4), (30, 50), (2, 40)), "queries": 2, "sinks": True},
    "a floor out of sight": {"floors": 1, "kv_start": [9, 0], "kv_len": [70, 0]},
    "gates": {"gates": 3, "queries": 3, "kv_len": [2, 60], "mask": lambda row, key: key != 58},
    "a gain": {"gain": (), "keys": 600, "spans": ((3, 300), (200, 420))},
    "a gain for each query": {"gain": (19,), "queries": 19},
    "a gain for each head, and no span": {"gain": (4, 1), "spans": (), "span_q": True},
    "a second query": {"span_q": True, "keys": 600, "spans": ((3, 300), (200, 420))},
    "a second query for some spans": {"span_q": [0], "heads": 22, "gain": (22, 2), "queries": 2},
    "a second query in a shared prefix": {
        **{"rows": 5, "keys": 320, "block_size": 16, "shared_prefix": 270, "softcap": 9.0},
        **{"spans": ((1, 200), (260, 290)), "span_q": [0], "gain": (), "floors": 1, "sinks": True},
    },
    "everything": {
        **{"rows": 3, "keys": 640, "block_size": 16, "shared_prefix": 400, "softcap": 9.0},
        **{"spans": ((1, 200), (390, 450), (100, 600)), "floors": 2, "gates": 2},
        **{"kv_len": [640, 401, 555], "kv_start": [0, 3, 0]},
    },
    **{f"size {size}": {"size": size} for size in (1, 7, 40, 72, 80, 96, 112, 128, 256)},
    **{f"group {n}": {"heads": n, "kv_heads": 1} for n in (1, 3, 4, 5, 6, 7, 8, 16, 17, 71)},
}


class Backend:
    def __init__(self, request):
        self.name = request.param.replace("interpreted", "triton")
        self.device = "cuda" if request.param in ("cuda", "triton") else "cpu"
        if request.param == "interpreted" and torch.cuda.is_available():
            pytest.skip("Triton runs on the GPU")
        self.op = request.getfixturevalue("emulated_op") if self.name == "emulated" else None

    def __call__(self, x):
        x = moved(x, self.device)
        if self.op:
            return kernels.attend(Inputs(**x, return_share=True), self.op)
        return attend(x, self.name)


ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "triton")]


@pytest.fixture(params=["torch", "cpu", "emulated", "interpreted", *ON_GPU])
def backend(request):
    return Backend(request)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_matches_the_oracle(backend, case, dtype):
    x = make_inputs(dtype=dtype, **CASES[case])
    assert_matches_oracle(backend(x), x)


@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_a_block_outside_the_pool_holds_no_key(backend, index):
    x = make_inputs(keys=96, block_size=16, gates=1)
    x["block_table"] = table = x["block_table"].to(index)
    limits = torch.iinfo(index)
    table[0, :4] = torch.tensor([-1, len(x["k"]), limits.max, limits.min])
    table[1, -1] = -1
    assert_matches_oracle(backend(x), x)


@pytest.mark.parametrize("backend", ["torch", "interpreted", ON_GPU[1]], indirect=True)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("case", ["holes and a tail", "a paged prefill", "a gain", "everything"])
def test_a_float8_cache(backend, case, dtype):
    x = make_inputs(dtype=dtype, float8=True, **CASES[case])
    assert_matches_oracle(backend(x), x)


def test_a_long_row_among_short_ones(backend):
    x = make_inputs(rows=3, heads=6, kv_heads=6, size=16, keys=8320, kv_len=[30, 8320, 4200])
    assert_matches_oracle(backend(x), x)


PACKED = {
    "float8": {"block_size": 16, "float8": True, "dtype": torch.bfloat16},
    "a bias for each row": {},
    "a bias for each head": {"per_head": True, "heads": 6, "sinks": True},
    "paged": {"block_size": 16, "per_query": True, "kv_start": [0, 0, 0, 30, 0]},
    "a window": {"block_size": 16, "window": 24},
    "floors and gates": {"block_size": 16, "floors": 1, "gates": 2, "dtype": torch.bfloat16},
    "gains and a second query": {"block_size": 16, "gain": (90,), "span_q": [1]},
}


@pytest.mark.parametrize("backend", ["torch", "auto", "interpreted", ON_GPU[1]], indirect=True)
@pytest.mark.parametrize("case", PACKED)
def test_rows_with_different_numbers_of_queries(backend, case):
    x = make_inputs(rows=5, queries=90, keys=592, kv_len=[70, 592, 9, 50, 3], **PACKED[case])
    by_token = {"q", "span_q", "gain", "floors", "gate_inputs", "gate_gains"}
    by_token |= {"bias"} if x["bias"].dim() > 2 else set()
    x |= {name: x[name][:1] for name in by_token & x.keys()}
    x["query_start"] = torch.tensor([0, 70, 71, 71, 84, 87], dtype=torch.int32)  # 3 tokens are left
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
