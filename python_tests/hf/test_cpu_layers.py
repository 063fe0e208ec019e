import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.models import tiny
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

from lapa2_ext.hf.cpu_layers import cpu_layers
from lapa2_ext.ops import kernels

pytestmark = pytest.mark.skipif(kernels.extension().cpu == "portable", reason="needs SIMD")


class Calls(TorchDispatchMode):
    ours = onednn = 0

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ours += func is torch.ops.lapa2_kernels.linear.default
        self.names |= {func.overloadpacket.__name__} if func.namespace == "lapa2_kernels" else set()
        self.onednn += func.namespace == "mkldnn"
        return func(*args, **(kwargs or {}))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def with_weight(weight):
    layer = nn.Linear(70, 33)
    layer.weight = nn.Parameter(weight)
    return layer


CASES = {  # the layer, its rows, and whether the kernel takes it
    "linear": (lambda: nn.Linear(70, 33), 5, True),
    "no bias": (lambda: nn.Linear(70, 33, bias=False), 64, True),
    "conv1d": (lambda: Conv1D(33, 70), 5, True),
    "sliced": (lambda: with_weight(torch.randn(33, 90)[:, :70]), 5, True),
    "bfloat16": (lambda: nn.Linear(70, 33).bfloat16(), 5, not torch.cpu._is_amx_tile_supported()),
    "no stride of 1": (lambda: with_weight(torch.randn(33, 140)[:, ::2]), 5, False),
    "many rows": (lambda: nn.Linear(70, 33), 65, False),
    "float64": (lambda: nn.Linear(70, 33).double(), 5, False),
    "a subclass": (lambda: Doubled(70, 33), 5, False),
}


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_products_equal_float64(case):
    make, rows, taken = CASES[case]
    torch.manual_seed(0)
    layer = make()
    if layer.bias is not None:
        layer.bias.normal_()
    x = torch.randn(rows, 1, 70).to(layer.weight.dtype)
    with cpu_layers(layer), Calls() as calls:
        out = layer(x)
    assert (calls.ours, out.dtype, "forward" in vars(layer)) == (taken, x.dtype, False)
    expected = copy.deepcopy(layer).double()(x.double())
    torch.testing.assert_close(out.double(), expected, atol=1e-4, rtol=torch.finfo(x.dtype).eps)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("case", ["linear", "no bias", "conv1d", "sliced"])
@torch.inference_mode()
def test_so_do_those_of_a_prefill_through_onednn(case, monkeypatch):
    monkeypatch.setattr("lapa2_ext.hf.cpu_linear.prefers_onednn", lambda: True)
    with torch.inference_mode(False), torch.no_grad():
        layer = CASES[case][0]()
        if layer.bias is not None:
            layer.bias.normal_()
    x = torch.randn(2, 90, 70)[:, -50:]
    with cpu_layers(layer), Calls() as calls:
        out = layer(x)
    expected = copy.deepcopy(layer).double()(x.double())
    assert calls.onednn == 1
    torch.testing.assert_close(out.double(), expected, atol=1e-4, rtol=0)


@pytest.mark.skipif(torch.cpu._is_amx_tile_supported(), reason="torch does all bfloat16 with AMX")
@pytest.mark.parametrize("case", ["linear", "no bias", "conv1d"])
@torch.no_grad()
def test_a_prefill_in_bfloat16_is_multiplied_in_float32_where_that_is_quicker(case, monkeypatch):
    monkeypatch.setattr("lapa2_ext.hf.cpu_linear.multiplies_bfloat16", lambda: False)
    monkeypatch.setattr("lapa2_ext.hf.cpu_linear._SLICE", 70 * 10)
    layer, x, dtypes = CASES[case][0]().bfloat16(), torch.randn(2, 50, 70).bfloat16(), []
    if layer.bias is not None:
        layer.bias.normal_()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            dtypes.extend([args[0].dtype] if "mm" in func.__name__ else [])
            return func(*args, **(kwargs or {}))

    with cpu_layers(layer), Products():
        out = layer(x)
    assert (dtypes, out.dtype) == ([torch.float32] * 4, torch.bfloat16)
    expected = copy.deepcopy(layer).double()(x.double())
    torch.testing.assert_close(out.double(), expected, atol=1e-4, rtol=torch.finfo(x.dtype).eps)


def test_gradients_and_other_threads_stay_with_torch():
    layer = nn.Linear(4, 3)

    @torch.no_grad()
    def ours():
        with Calls() as calls:
            layer(torch.ones(2, 4))
        return calls.ours

    with cpu_layers(layer), ThreadPoolExecutor(1) as pool:
        layer(torch.ones(2, 4)).sum().backward()
        assert (ours(), pool.submit(ours).result()) == (1, 0)
    assert torch.equal(layer.weight.grad, torch.full((3, 4), 2.0))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@torch.no_grad()
def test_onednn_sees_few_shapes(monkeypatch):
    """It keeps memory for each."""
    monkeypatch.setattr("lapa2_ext.hf.cpu_linear.prefers_onednn", lambda: True)
    layer, shapes = nn.Linear(8, 4), set()

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            shapes.update([args[0].shape] if func.namespace == "mkldnn" else [])
            return func(*args, **(kwargs or {}))

    for x in (torch.randn(rows, 8) for rows in range(65, 1500, 23)):
        with cpu_layers(layer), Shapes():
            out = layer(x)
        torch.testing.assert_close(out, layer(x))
    assert 0 < len(shapes) <= 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("family", "taken"),
    [
        ("llama", {"rms_norm", "rotary"}),
        ("qwen3", {"rms_norm", "rotary"}),
        ("gemma2", {"rotary"}),  # its norm adds 1 to the weight
        ("helium", set()),  # its rotation pairs neighbours
        ("gpt_neox", set()),  # it rotates a quarter of each head
    ],
)
@torch.no_grad()
def test_norms_and_rotations_are_ours_only_where_they_are_llamas(family, taken, dtype):
    sizes = {"intermediate_size": 48, "head_dim": 8, "num_key_value_heads": 2}
    model = tiny(family, **sizes if family == "helium" else {}).to(dtype)
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight) / 4 * (weight.dim() == 1))
    ids = torch.randint(2, 90, (2, 9))
    with cpu_layers(model), Calls() as calls:
        ours = model(ids).logits
    with Calls() as later:
        expected = model(ids).logits
    assert (calls.names - {"linear"}, later.names) == (taken, set())
    tolerance = (
        100 * torch.finfo(dtype).eps if dtype is torch.float32 else 16 * torch.finfo(dtype).eps
    )
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)
