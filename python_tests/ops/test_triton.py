"""What the interpreter cannot show: that the Triton kernels compile for GPUs, and fit them."""

import os
import subprocess
import sys

import pytest
import torch
from support.attention import make_inputs

from lapa2_ext.ops import triton_backend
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
]


def compile_for(capability):
    """Stands in for the driver, and lets each launch stop at its compiled code."""
    import triton
    from triton.backends.compiler import GPUTarget

    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

    def run(kernel, *args, **options):
        compiled = launch(kernel, *args, **options | {"warmup": True})
        assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_BYTES[capability]
        print(kernel.__name__, compiled.metadata.shared)

    triton.runtime.driver.set_active(Driver())
    launch, triton.JITFunction.run = triton.JITFunction.run, run
    triton_backend.target = lambda _: triton_backend.Target(400, capability >= 80)
    for call in CALLS:
        x = make_inputs(**{name: value for name, value in call.items() if name != "packed"})
        if "packed" in call:
            x |= {"q": x["q"].transpose(0, 2), "query_start": torch.arange(3)}
        triton_backend.attend(Inputs(**x, return_share=True))


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_kernels_compile_and_fit(capability):
    settings = {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, str(capability)]
    compiled = subprocess.check_output(command, env=os.environ | settings, text=True)
    assert compiled.split()[::2] == ["attend", "merge", "attend", "attend"]


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setattr(triton_backend.module(), "INTERPRETED", False)
    assert "TRITON_INTERPRET=1" in triton_backend.obstacle(Inputs(**make_inputs()))


if __name__ == "__main__":
    compile_for(int(sys.argv[1]))
