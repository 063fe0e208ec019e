"""The op's contract with torch and with its caller."""

import pytest
import torch
from support.attention import assert_matches_oracle, make_inputs

from lapa2_ext import biased_attention
from lapa2_ext.ops.inputs import Inputs

EVERYTHING = {"queries": 3, "per_query": True, "sinks": True, "softcap": 4.0, "keys": 9, "size": 8}
EVERYTHING |= {"gain": (3,), "span_q": [0]}
TABLE = torch.zeros(2, 2, dtype=torch.int32)
PAGED = {"keys": 32, "block_size": 16, "kv_start": [0, 3], "shared_prefix": 16, "size": 8}


def finite(x):
    return x | {name: x[name].nan_to_num(0, 0, 0) for name in "kv"}


def test_equals_sdpa_under_the_same_additive_mask():
    x = make_inputs(spans=((3, 9),), rows=1)
    mask = torch.zeros(1, 70)
    mask[:, 3:9] = x["bias"]
    expected = torch.nn.functional.scaled_dot_product_attention(
        x["q"], x["k"], x["v"], attn_mask=mask, enable_gqa=True
    )
    torch.testing.assert_close(biased_attention(**x), expected)


@pytest.mark.parametrize("return_share", [False, True])
@pytest.mark.parametrize("options", [{}, {**EVERYTHING, "kv_len": [9, 5]}, PAGED])
def test_opcheck(options, return_share):
    x = finite(make_inputs(**options))
    for name in x.keys() & {"q", "k", "v", "bias", "sinks", "gain", "span_q"}:
        x[name].requires_grad_()
    arguments = tuple(Inputs(**x, return_share=return_share))
    results = torch.library.opcheck(torch.ops.lapa2_ext.biased_attention.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_first_and_second_gradients():
    x = finite(make_inputs(**EVERYTHING, dtype=torch.float64, heads=2, kv_heads=1, kv_len=[9, 2]))
    names = ("q", "k", "v", "bias", "sinks", "gain", "span_q")
    leaves = [x[name].double().requires_grad_() for name in names]

    def attend(*values):
        return biased_attention(**x | dict(zip(names, values, strict=True)))

    assert torch.autograd.gradcheck(attend, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, leaves, fast_mode=True)


def test_the_share_has_the_gradient_of_a_softmax():
    x = make_inputs(spans=((1, 20),), rows=1, heads=1, kv_heads=1)
    _, share = biased_attention(**x | {"bias": x["bias"].requires_grad_()}, return_share=True)
    share.sum().backward()
    torch.testing.assert_close(x["bias"].grad.sum(), (share * (1 - share)).sum())


def test_nan_in_dead_slots_does_not_reach_the_gradients():
    def gradients(x):
        leaves = [x[name].requires_grad_() for name in ("q", "k", "v", "bias")]
        return torch.autograd.grad(biased_attention(**x).square().sum(), leaves)

    options = {"rows": 3, "mask": lambda row, key: key % 3 > 0, "kv_len": [70, 20, 0], "softcap": 5}
    dirty, clean = gradients(make_inputs(**options)), gradients(finite(make_inputs(**options)))
    torch.testing.assert_close(dirty, clean)
    assert all(gradient.abs().max() > 0 for gradient in dirty)


def test_compiles_as_one_graph_for_any_length():
    compiled = torch.compile(biased_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for keys in (40, 90):
        x = make_inputs(keys=keys, kv_len=[30, keys])
        assert_matches_oracle(compiled(**x, return_share=True), x)


def test_autocast_does_not_lower_the_precision():
    x = make_inputs()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert_matches_oracle(biased_attention(**x, return_share=True, backend="torch"), x)


def test_pytorch_takes_shapes_that_no_kernel_does():
    x = make_inputs(size=300, spans=[(i, i + 9) for i in range(7)])
    x["v"] = x["v"][..., ::3]
    assert_matches_oracle(biased_attention(**x, return_share=True, backend="torch"), x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(2, 4, 64)}, r"\[rows, heads, positions, size\]"),
        ({"q": torch.zeros(2, 3, 1, 64)}, "3 heads are not a multiple"),
        ({"k": torch.zeros(2, 2, 70, 32)}, "k must have shape"),
        ({"v": torch.zeros(2, 2, 69, 64)}, "v must have shape"),
        ({"k": torch.zeros(2, 2, 70, 64).half()}, "k must be torch.float32"),
        ({"spans": torch.zeros(2, 2)}, r"spans must be \[rows, n, 2\]"),
        ({"spans": torch.zeros(2, 2, 2)}, "spans must be torch.int32"),
        ({"bias": torch.zeros(2, 3)}, "bias must have shape"),
        ({"bias": torch.zeros(2, 2).bfloat16()}, "bias must be torch.float32"),
        ({"gain": torch.zeros(2, 3)}, "gain must have shape"),
        ({"span_q": torch.zeros(2, 4, 2, 64)}, "span_q must have shape"),
        ({"span_q_mask": torch.ones(2, 2).bool()}, "span_q_mask needs span_q"),
        ({"key_mask": torch.ones(2, 70)}, "key_mask must be torch.bool"),
        ({"kv_len": torch.ones(3).int()}, "kv_len must have shape"),
        ({"kv_len": torch.ones(2, device="meta").int()}, "kv_len is on device meta"),
        ({"sinks": torch.ones(2)}, "sinks must have shape"),
        ({"softcap": 0.0}, "softcap must be positive"),
        ({"scale": float("nan")}, "scale must be finite"),
        ({"backend": "flash"}, "backend must be one of"),
        ({"kv_start": torch.ones(2)}, "kv_start must be torch.int32"),
        ({"block_table": TABLE}, "a block_table needs kv_len"),
        ({"block_table": TABLE[0]}, r"block_table must have shape \[2, any\]"),
        ({"block_table": TABLE, "kv_len": TABLE[0]}, "a multiple of 16, not 70"),
        ({"query_start": torch.arange(3)}, r"q must be \[1, heads, tokens, size\]"),
        ({"shared_prefix": 71}, "shared_prefix must lie between 0 and 70"),
        ({"shared_rows": 3}, "shared_rows must divide the 2 rows"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(ValueError, match=message):
        biased_attention(**make_inputs() | change)


def test_the_gradient_of_a_paged_cache_lands_in_its_blocks():
    plain, paged = (make_inputs(**PAGED | {"block_size": size}) for size in (None, 16))
    for x in (plain, paged):
        x["v"] = x["v"].clone().requires_grad_()
        biased_attention(**x).square().sum().backward()
    gathered = paged["v"].grad[paged["block_table"]].transpose(1, 2).flatten(2, 3)
    torch.testing.assert_close(gathered, plain["v"].grad)


def test_a_forced_backend_never_falls_back():
    with pytest.raises(RuntimeError, match="backend='cuda' cannot run: the tensors are on cpu"):
        biased_attention(**make_inputs(), backend="cuda")


def test_a_bias_of_minus_infinity_hides_its_span_from_a_prefill_too():
    q, k, v = torch.randn(3, 1, 1, 17, 8, generator=torch.Generator().manual_seed(0))
    hidden = {"spans": torch.tensor([[[0, 4]]]).int(), "bias": torch.tensor([[-torch.inf]])}
    out, share = biased_attention(q, k, v, **hidden, return_share=True)
    assert not out[:, :, :4].any() and not share.any()
    rest = (x[:, :, 4:] for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*rest, is_causal=True)
    torch.testing.assert_close(out[:, :, 4:], expected)
