"""A step of vLLM's batch, with no vLLM: what a captured graph needs, and the schedules' numbers."""

import collections
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.attention import make_inputs
from support.steps import HEADS, KEYS, PROMPT, REQUESTS, rotation_on
from support.tape import Tape
from support.work import Work

from lapa2_ext import Constant
from lapa2_ext.attention.attend import layer_attention
from lapa2_ext.attention.formula import Column
from lapa2_ext.attention.layers import Layers, LayerSteering
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.control.spans import TokenSpan
from lapa2_ext.engine.replay import HostSyncs, capture
from lapa2_ext.ops import backends, triton_backend
from lapa2_ext.ops.lowering import gathered
from lapa2_ext.serving import biases
from lapa2_ext.serving.planner import Planner
from lapa2_ext.serving.steps import Layer, most_scratch


class Batch:
    """Its tensors keep their addresses, as vLLM's do."""

    def __init__(self, device, tokens):
        x = make_inputs(rows=4, keys=KEYS, block_size=16)
        self.k, self.v, self.table = (x[name].to(device) for name in ("k", "v", "block_table"))
        self.q = 2 * torch.randn(tokens, 4, 64).to(device)
        self.out, self.weights = torch.zeros_like(self.q), HEADS.weights[0].to(device)
        self.kv_len = torch.zeros(4, dtype=torch.int32, device=device)
        self.rotation = rotation_on(device)
        self.planner = Planner(4, 3, True, True, torch.device(device))

    def plan(self, order, lengths, counts):
        self.now = [*zip(order, lengths, counts, strict=True)]
        rows = np.zeros((4, biases.MAX_SPANS, len(Column)), np.float32)
        for row, (request, _, _) in enumerate(self.now):
            rows[row, : len(REQUESTS[request])] = biases.rows_of(REQUESTS[request], PROMPT)
        self.kv_len.copy_(torch.tensor(lengths))
        positions = [p for _, end, count in self.now for p in range(end - count, end)]
        positions = self.kv_len.new_tensor(positions + [0] * (len(self.q) - len(positions)))
        starts = np.cumsum([0, *counts])
        tensors = positions, self.kv_len.new_tensor(starts), self.kv_len, self.table
        with HostSyncs() as syncs:
            parts = self.planner.plan(rows, starts, max(counts), *tensors, np.array(lengths))
        assert self.q.is_cuda or not syncs.found
        return parts

    def attend(self, parts):
        for factor in (0, 1):  # the second reuses what the first has prepared
            layer = Layer(4, LayerSteering(self.rotation, True, self.weights))
            parts.run_layer(self.q * factor, self.k, self.v, self.out, layer)
        return self.out

    def check(self):
        """Against the path that transformers takes, one request at a time."""
        k, v = (gathered(x, self.table).cpu() for x in (self.k, self.v))
        first = 0
        for row, (request, end, count) in enumerate(x for x in self.now if x[2]):
            real = torch.ones(1, PROMPT, dtype=torch.bool)
            table = SpanTable.of(
                [REQUESTS[request]], real, Layers(1, rotations={0: rotation_on("cpu")})
            )
            metadata = table.metadata(torch.tensor([end], dtype=torch.int32), count, decoding=False)
            q, out = (
                x[first : first + count].cpu().transpose(0, 1)[None] for x in (self.q, self.out)
            )
            mask = torch.ones(end, end, dtype=torch.bool).tril()[None, None, -count:]
            expected, _ = layer_attention(
                q, k[[row], :, :end], v[[row], :, :end], metadata, 0, mask
            )
            torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)
            first += count


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.mark.parametrize("counts", [[1, 1, 30, 41], [3, 1, 1, 3], [35, 20, 20, 41]], ids=str)
@pytest.mark.parametrize("last", [1, 4])
@pytest.mark.parametrize("kernel", ["auto", "triton"])
def test_requests_that_decode_beside_those_that_prefill(device, counts, last, kernel, monkeypatch):
    if kernel == "triton":
        if device == "cpu" and torch.cuda.is_available():
            pytest.skip("Triton runs on the GPU")
        monkeypatch.setattr(backends, "kernel_for", lambda x: triton_backend)
    batch = Batch(device, sum(counts))
    batch.attend(batch.plan([3, 1, 2, last], [50, 90, 36, 41], counts))
    batch.check()


@pytest.mark.parametrize(
    ("order", "floored"), [([2, 1, 3, 4], [1]), ([1, 4, 2, 3], [20]), ([1, 4, 1, 3], [])]
)
def test_only_the_calls_with_a_floor_pay_for_it(order, floored):
    calls = Batch("cpu", 92).plan(order, [50, 90, 36, 41], [1, 30, 20, 41]).calls
    assert [x.queries for x in calls if "floors" in x.arguments] == floored


@pytest.mark.parametrize("queries", [1, 3])
def test_a_captured_step_follows_the_batch(device, queries):
    batch = Batch(device, 4 * queries)
    parts = batch.plan([0] * 4, [queries] * 4, [queries] * 4)  # as vLLM does, with nothing steered
    batch.attend(parts)
    with HostSyncs() as syncs:
        batch.attend(parts)
    assert not syncs.found
    parts = batch.plan([0] * 4, [queries] * 4, [queries] * 4)
    replay, _ = (capture if device == "cuda" else Tape().capture)(lambda: batch.attend(parts))
    for order, lengths, real in (
        ([0, 1, 2, 3], [41, 96, 70, 55], 4),
        ([4, 0, 4, 2], [40, 50, 90, 55], 4),
        ([2, 1, 0, 0], [44, 60, 0, 0], 2),
        ([0, 0, 0, 0], [45, 61, 50, 50], 4),
        ([0, 4, 0, 0], [45, 61, 50, 50], 4),
    ):
        batch.plan(order, lengths, [queries] * real + [0] * (4 - real))
        replay()
        batch.check()


@pytest.fixture
def idle_kernels(monkeypatch):
    """Triton's launches as on an H100, up to the kernels themselves."""
    idle = collections.defaultdict(lambda: lambda *_, **__: None)
    monkeypatch.setattr(backends, "kernel_for", lambda _: triton_backend)
    monkeypatch.setattr(triton_backend, "module", lambda: SimpleNamespace(attend=idle, merge=idle))
    monkeypatch.setattr(triton_backend, "target", lambda _: triton_backend.Target(396, (9, 0)))


def planned_on_meta(request, counts):
    """With Llama-3-8B's heads. Returns the work of the plan and that of a layer."""
    rows = np.zeros((len(counts), biases.MAX_SPANS, len(Column)), np.float32)
    rows[:, : len(request)] = biases.rows_of(request, max(counts))
    starts, planner = np.cumsum([0, *counts]), Planner(256, 1, False, True, torch.device("meta"))
    with torch.device("meta"):
        tensors = [torch.empty(x, dtype=torch.int32) for x in (sum(counts), len(starts), len(rows))]
        table, q = torch.empty(len(rows), 512).int(), torch.empty(sum(counts), 32, 128).bfloat16()
        cache, out = q.new_empty(9, 8, 16, 128), torch.empty_like(q)
    layer = Layer(32, LayerSteering(rotation_on("meta", 128), True))
    with Work() as planning:
        step = planner.plan(rows, starts, max(counts), *tensors, table, np.array(counts))
    step.run_layer(q, cache, cache, out, layer)
    with Work() as running:
        step.run_layer(q, cache, cache, out, layer)
    return planning, running, q


@pytest.mark.parametrize("counts", [[1] * 256, [1] * 200 + [4000] * 2], ids=["decode", "mixed"])
def test_a_step_that_steers_nothing_plans_next_to_nothing(counts, idle_kernels):
    assert len(planned_on_meta([], counts)[0].launches) <= (max(counts) > 1)


@pytest.mark.parametrize("kind", [2, 4], ids=["floor", "default"])
def test_a_prefill_keeps_within_the_scratch_that_vllm_is_told_of(kind, idle_kernels):
    """Only the steered tokens are rotated, so the default takes one copy of the queries."""
    _, running, q = planned_on_meta(REQUESTS[kind], [4096] * 2)
    assert running.scratch <= (most_scratch(q) if kind == 2 else 1.02 * q.nbytes)
    assert running.scratch > q.nbytes


def test_a_blocks_hash_covers_what_acts_on_it():
    def acting(end, spans=REQUESTS[1], prompt=PROMPT):
        return biases.acting_before(biases.rows_of(spans, prompt), end)

    assert not acting(3) and acting(4)  # position 3 is the first biased query
    assert acting(39, prompt=40) == acting(39, prompt=50)
    assert acting(40, prompt=40) != acting(
        40, prompt=50
    )  # the heads differ for a query that chooses
    assert not acting(37, REQUESTS[4]) and acting(
        38, REQUESTS[4]
    )  # all before the opening is plain
    late = [TokenSpan(range(1, 3), Constant(2))]
    assert not acting(40, late) and acting(41, late)


@pytest.mark.parametrize("spans", REQUESTS)
def test_a_hash_changes_only_where_it_is_said_to(spans):
    rows = biases.rows_of(spans, PROMPT)
    acting = [biases.acting_before(rows, end) for end in range(KEYS)]
    changes = {end for end in range(1, KEYS) if acting[end] != acting[end - 1]}
    assert changes <= set(biases.changes_of(rows)) and bool(changes) == bool(spans)
