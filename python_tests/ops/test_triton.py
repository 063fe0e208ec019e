"""What the interpreter cannot show: that the Triton kernels compile for GPUs, and fit them."""

import os
import subprocess
import sys

import pytest
import torch
from support.attention import make_inputs
from support.compiling import pretend_gpu

from lapa2_ext.ops import self_check, triton_backend
from lapa2_ext.ops.inputs import Inputs

SHARED_BYTES = {75: 64 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most that a block can have
EVERYTHING = {
    "floors": 1,
    "gates": 2,
    "sinks": True,
    "softcap": 3.0,
    "shared_prefix": 64,
    "window": 9,
    "gain": (),
    "span_q": [0],
}
CALLS = [
    {**EVERYTHING, "dtype": torch.bfloat16, "size": 128, "keys": 640, "block_size": 16},
    {"dtype": torch.float16, "size": 256, "queries": 70, "mask": lambda row, key: key > row}
    | {"gain": (70,), "span_q": True},
    {"dtype": torch.float32, "size": 80, "spans": (), "packed": True},
    {"dtype": torch.bfloat16, "size": 128, "keys": 64, "block_size": 16, "packed": True}
    | {"gain": (), "span_q": True},
    {"dtype": torch.bfloat16, "size": 128, "keys": 64, "block_size": 16, "float8": True},
]


def compile_for(capability):
    variants = pretend_gpu(capability)
    for call in CALLS:
        if call.get("float8") and capability < 89:
            continue
        x = make_inputs(**{name: value for name, value in call.items() if name != "packed"})
        if "packed" in call:
            x |= {"q": x["q"].transpose(0, 2), "query_start": torch.arange(3)}
            x |= {"span_q": x["span_q"].transpose(0, 2)} if "span_q" in call else {}
        triton_backend.attend(Inputs(**x, return_share=True))
    for (name, _), code in variants.items():
        assert code.asm["cubin"] and code.metadata.shared <= SHARED_BYTES[capability]
        print(name, "cp.async.cg" in code.asm["ptx"])
    default_prefill = [*variants.values()][4].asm["ptx"]
    assert ("wgmma" in default_prefill) == (capability == 90)


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_kernels_compile_and_fit_and_pipeline_their_loads(capability):
    settings = {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, str(capability)]
    compiled = subprocess.check_output(command, env=os.environ | settings, text=True).splitlines()
    attend = f"attend {capability >= 80}"
    assert compiled == [attend, "merge False", *[attend] * (3 + (capability >= 89))]


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton runs on the GPU")
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_self_check_runs_the_kernel_that_a_prefill_would(is_packed, monkeypatch):
    monkeypatch.setattr(self_check, "_verdicts", {})
    form, cpu = self_check.Form(torch.float16, 16, False, is_packed, True), torch.device("cpu")
    assert self_check.failure(triton_backend, cpu, form) is None
    self_check._verdicts.clear()
    attend = triton_backend.attend

    def wrong_if_packed(x):
        return attend(x if x.query_start is None else x._replace(v_scale=None))

    monkeypatch.setattr(triton_backend, "attend", wrong_if_packed)
    assert bool(self_check.failure(triton_backend, cpu, form)) == is_packed


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setattr(triton_backend.module(), "INTERPRETED", False)
    assert "TRITON_INTERPRET=1" in triton_backend.unsupported_reason(Inputs(**make_inputs()))


if __name__ == "__main__":
    compile_for(int(sys.argv[1]))
