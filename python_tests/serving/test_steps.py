"""A step of vLLM's batch, with no vLLM: what a captured graph needs, and the schedules' numbers."""

import numpy as np
import pytest
import torch
from support.attention import make_inputs
from support.tape import Tape

from lapa2_ext import Constant, HeadFloor, LengthAware, RuleGain
from lapa2_ext.attention.attend import attend
from lapa2_ext.attention.formula import Column
from lapa2_ext.attention.metadata import Layers
from lapa2_ext.attention.rotation import Frequencies, Rotation
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.control.heads import Heads, Role
from lapa2_ext.control.rule_gain import Band, Part
from lapa2_ext.control.schedules import RuleBias
from lapa2_ext.control.spans import TokenSpan
from lapa2_ext.engine.replay import HostSyncs, capture
from lapa2_ext.ops.lowering import gathered
from lapa2_ext.serving import biases
from lapa2_ext.serving.steps import Planner

PROMPT, KEYS = 40, 96
HEADS = Heads(None, torch.randn(1, 4, 3, 66, generator=torch.Generator().manual_seed(0)) / 8)
REQUESTS = [
    [],
    [TokenSpan(range(1, 3), RuleBias(), 1.5, calibration=(HEADS, Role.RULE))],
    [
        TokenSpan(range(2, 9), Constant(2), -1),
        TokenSpan(range(20, 30), HeadFloor(0.7, prefill=True)),
    ],
    [TokenSpan(range(i, i + 9), LengthAware(0.3, prefill=i % 2 == 0)) for i in range(8)],
    [
        TokenSpan(range(1, 6), RuleGain(), part=Part(Role.RULE, 12, 3, distance=20)),
        TokenSpan(range(8, 26), RuleGain(), part=Part(Role.HISTORY, 12, 3)),
        TokenSpan(range(28, 37), RuleGain(), part=Part(Role.QUESTION, 3, 3)),
    ],
]


def rotation_on(device):
    (source := torch.nn.Module()).register_buffer("inv_freq", 0.7 ** torch.arange(32.0))
    column = torch.arange(64, device=device)
    return Rotation(
        Frequencies(source.to(device), "inv_freq"), column // 2, column ^ 1, column % 2 * 2 - 1
    )


class Batch:
    """Its tensors keep their addresses, as vLLM's do."""

    def __init__(self, device, tokens):
        x = make_inputs(rows=4, keys=KEYS, block_size=16)
        self.k, self.v, self.table = (x[name].to(device) for name in ("k", "v", "block_table"))
        self.q = 2 * torch.randn(tokens, 4, 64).to(device)
        self.out, self.weights = torch.zeros_like(self.q), HEADS.weights[0].to(device)
        self.kv_len = torch.zeros(4, dtype=torch.int32, device=device)
        self.rotation = rotation_on(device)
        self.planner = Planner(4, True, True, torch.device(device))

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
            parts = self.planner.plan(rows, starts, max(counts), *tensors)
        assert self.q.is_cuda or not syncs.found
        return parts

    def attend(self, parts):
        for part in parts:
            layer = {"k": self.k, "v": self.v, "gate_weights": self.weights}
            part.attend(self.q, self.out, True, Band.MIDDLE, self.rotation, **layer)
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
            expected, _ = attend(q, k[[row], :, :end], v[[row], :, :end], metadata, 0, mask)
            torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)
            first += count


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.mark.parametrize("counts", [[1, 1, 30, 41], [3, 1, 1, 3], [35, 20, 20, 41]], ids=str)
@pytest.mark.parametrize("last", [1, 4])
def test_requests_that_decode_beside_those_that_prefill(device, counts, last):
    batch = Batch(device, sum(counts))
    batch.attend(batch.plan([3, 1, 2, last], [50, 90, 36, 41], counts))
    batch.check()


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
    ):
        batch.plan(order, lengths, [queries] * real + [0] * (4 - real))
        replay()
        batch.check()


def test_a_blocks_hash_covers_what_acts_on_it():
    def acting(end, spans=REQUESTS[1], prompt=PROMPT):
        return biases.acting_before(biases.rows_of(spans, prompt), end)

    assert not acting(3) and acting(4)  # position 3 is the first biased query
    assert acting(39, prompt=40) == acting(39, prompt=50)
    assert acting(40, prompt=40) != acting(
        40, prompt=50
    )  # the heads differ for a query that chooses
    assert not acting(28, REQUESTS[4]) and acting(29, REQUESTS[4])  # earlier turns stay plain
    late = [TokenSpan(range(1, 3), Constant(2))]
    assert not acting(40, late) and acting(41, late)
