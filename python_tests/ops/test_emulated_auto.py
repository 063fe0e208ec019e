"""`backend="auto"` as a GPU user meets it, with the emulator standing in for the device."""

import math
import warnings

import pytest
import torch
from support.attention import assert_matches_oracle, make_inputs

from lapa2_ext import biased_attention, steer
from lapa2_ext.ops import backends, kernels, self_check


@pytest.fixture
def launches(emulated_op, monkeypatch, no_shortcuts):
    """Makes the emulated kernel the CPU's, and lists the inputs of its calls."""
    calls, attend = [], kernels.attend
    monkeypatch.setattr(kernels, "attend", lambda x: calls.append(x) or attend(x, emulated_op))
    monkeypatch.setattr(backends, "_warned", set())
    monkeypatch.setattr(self_check, "_verdicts", {})
    return calls


def test_distilgpt2_generates_the_same_through_the_kernel(distilgpt2, launches, monkeypatch):
    model, tokenizer = distilgpt2
    prompts = ["Very positive: The movie", "Very positive: The old museum by the river"]
    rows = [tokenizer.encode(prompt) for prompt in prompts]
    ids = torch.tensor([[0] * (len(rows[1]) - len(row)) + row for row in rows])

    def run(alpha):
        with steer(model, tokenizer, prefix="Very positive:", alpha=alpha):
            out = model.generate(
                ids,
                attention_mask=(ids != 0).long(),
                max_new_tokens=12,
                output_logits=True,
                return_dict_in_generate=True,
            )
        return out.sequences, torch.stack(out.logits)

    emulated = run(1.0)
    assert len(launches) == 2 + 11 * model.config.n_layer  # the self-check, then each decode step
    monkeypatch.setattr(backends, "KERNEL_DEVICES", ())
    torch.testing.assert_close(emulated, run(1.0), atol=1e-3, rtol=0)
    assert not torch.equal(emulated[0], run(0.0)[0])


@pytest.mark.parametrize("dtype", kernels.DTYPES, ids=str)
def test_a_right_kernel_is_checked_once_and_then_used(launches, dtype):
    x = make_inputs(dtype=dtype)
    random_state = torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            assert_matches_oracle(biased_attention(**x, return_share=True), x)
    assert len(launches) == 2 + 3
    assert torch.equal(torch.get_rng_state(), random_state)


def refuse(x):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x._replace(bias=x.bias * 0),
        lambda x: x._replace(key_mask=None),
        lambda x: x._replace(v=x.v * math.nan),
        refuse,
    ],
    ids=["ignores the bias", "ignores the mask", "gives NaN", "cannot launch"],
)
def test_a_wrong_kernel_warns_and_falls_back(launches, monkeypatch, damage):
    attend = kernels.attend
    monkeypatch.setattr(kernels, "attend", lambda x: attend(damage(x)))
    x = make_inputs(dtype=torch.bfloat16)
    with pytest.warns(
        RuntimeWarning, match="falls back to PyTorch: the kernel failed its self-check"
    ):
        assert_matches_oracle(biased_attention(**x, return_share=True), x)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"size": 264}, "head size 264"), ({"spans": [(0, 2)] * 9}, "9 spans")],
)
def test_a_shape_beyond_the_kernel_warns_and_falls_back(launches, options, reason):
    x = make_inputs(**options)
    with pytest.warns(RuntimeWarning, match=reason):
        assert_matches_oracle(biased_attention(**x, return_share=True), x)
    assert not launches


@pytest.mark.parametrize("name", ["k", "v", "spans", "bias", "key_mask", "kv_len"])
def test_the_binding_checks_shapes_itself(emulated_op, name):
    x = make_inputs(per_head=True, per_query=True, mask=lambda row, key: key > 1, kv_len=[5, 5])
    x[name] = x[name][:1]
    with pytest.raises(RuntimeError, match=f"{name} has the wrong shape"):
        emulated_op(*x.values(), None, 1.0, 0.0, False)


def test_a_kernel_that_fails_its_self_check_is_not_named_as_the_backend(monkeypatch):
    monkeypatch.setattr(self_check, "_verdicts", {})
    attend = kernels.attend
    monkeypatch.setattr(kernels, "attend", lambda x: attend(x._replace(bias=-x.bias)))
    assert backends.describe(torch.device("cpu")).startswith("PyTorch, because the kernel failed")
