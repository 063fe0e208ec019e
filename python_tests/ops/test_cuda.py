"""What only hardware can show: streams, graphs, devices and memory."""

import pytest
import torch
from support.attention import assert_matches_oracle, make_inputs, moved

from lapa2_ext import biased_attention
from lapa2_ext.ops import backends, kernels, self_check, triton_backend

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["cuda", "triton"])
def attend(request):
    return lambda x: biased_attention(**x, return_share=True, backend=request.param)


def on_gpu(device="cuda", **options):
    return moved(make_inputs(dtype=torch.bfloat16, **options), device)


@pytest.mark.parametrize("dtype", kernels.DTYPES, ids=str)
@pytest.mark.parametrize("size", [64, 80, 128, 256])
@pytest.mark.parametrize("backend", [kernels, triton_backend], ids=["cuda", "triton"])
def test_the_self_check_passes(backend, dtype, size):
    form = self_check.Form(dtype, size)
    assert self_check.failure(backend, torch.device("cuda", 0), form) is None
    if backend is triton_backend and size == 128:
        packed = form._replace(is_decode=False, is_packed=True)
        assert self_check.failure(backend, torch.device("cuda", 0), packed) is None


def test_runs_on_the_current_stream(attend):
    x = on_gpu(keys=3000)
    late = x | {"q": torch.zeros_like(x["q"])}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # any other stream would read q before the copy
        late["q"].copy_(x["q"])
        result = attend(late)
    torch.cuda.synchronize()
    assert_matches_oracle(result, x)


def test_a_graph_follows_new_inputs_and_lengths(attend):
    x = on_gpu(keys=2048, kv_len=[100, 100])
    attend(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a host sync would fail the capture
        result = attend(x)
    for name, tensor in on_gpu(keys=2048, kv_len=[2000, 7], seed=1).items():
        x[name].copy_(tensor)
    graph.replay()
    assert_matches_oracle(result, x)
    torch.testing.assert_close(result, attend(x), atol=0, rtol=0)


def test_a_view_of_the_cache_is_not_copied(attend):
    x = on_gpu(keys=20000, size=128)
    x |= {name: x[name].transpose(1, 2).contiguous().transpose(1, 2)[:, :, 5:] for name in "kv"}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attend(x)
    assert torch.cuda.max_memory_allocated() - before < x["k"].nbytes / 10


def test_a_row_stride_of_2_to_the_30(attend):
    x = on_gpu(rows=3)
    far = torch.empty(2**31 + x["k"][0].numel(), dtype=torch.bfloat16, device="cuda")
    x["k"] = far.as_strided(x["k"].shape, (2**30, *x["k"].stride()[1:])).copy_(x["k"])
    assert_matches_oracle(attend(x), x)


def test_a_device_that_is_not_the_current_one(attend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    x = on_gpu("cuda:1", keys=3000)
    assert_matches_oracle(attend(x), x)
    assert torch.cuda.current_device() == 0


def test_mixed_devices_are_an_error(attend):
    x = on_gpu()
    with pytest.raises(ValueError, match="bias is on device cpu"):
        attend(x | {"bias": x["bias"].cpu()})


def test_a_shape_beyond_the_kernel_warns_or_fails(attend, monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())
    x = on_gpu(size=320)
    with pytest.raises(RuntimeError, match="head size 320"):
        attend(x)
    with pytest.warns(RuntimeWarning, match="head size 320"):
        assert_matches_oracle(biased_attention(**x, return_share=True), x)


@pytest.mark.filterwarnings("error:lapa2_ext falls back")
def test_without_the_cuda_kernel_triton_serves(monkeypatch):
    monkeypatch.setattr(kernels, "device_obstacle", lambda _: "lapa2_ext was built without nvcc")
    x = on_gpu(keys=20000, size=128, kv_len=[20000, 900])
    biased_attention(**x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = biased_attention(**x, return_share=True)
    assert torch.cuda.max_memory_allocated() - before < x["k"].nbytes / 10
    assert_matches_oracle(result, x)


def test_opcheck():
    x = on_gpu(keys=900)
    op = torch.ops.lapa2_ext.biased_attention.default
    results = torch.library.opcheck(op, tuple(x.values()), {"backend": "cuda"})
    assert set(results.values()) == {"SUCCESS"}
