"""Triton compiles nothing once a server has warmed up. This counts its variants, with no GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.compiling import pretend_gpu
from support.steps import HEADS, PROMPT, REQUESTS, rotation_on

from lapa2_ext.attention.formula import Column
from lapa2_ext.attention.layers import LayerSteering
from lapa2_ext.ops import backends, triton_backend
from lapa2_ext.serving import biases
from lapa2_ext.serving.planner import Planner
from lapa2_ext.serving.steps import Layer

MOST_REQUESTS, DRAFTS = 40, 2


def traffic(planner, steps):
    random = np.random.default_rng(0)
    known = [biases.rows_of(spans, PROMPT) for spans in REQUESTS]
    table = torch.zeros(MOST_REQUESTS, 513, dtype=torch.int32)
    for _ in range(steps):
        decodes = [random.integers(1, 2 + DRAFTS)] * random.integers(MOST_REQUESTS - 4)
        counts = [*decodes, *random.choice([1, 2, 16, 33, 200], random.integers(not decodes, 4))]
        rows = np.zeros((len(counts), biases.MAX_SPANS, len(Column)), np.float32)
        kinds = random.choice(len(known), random.integers(1, 3))
        for row, kind in zip(rows, random.choice(kinds, len(rows)), strict=True):
            row[: len(known[kind])] = known[kind]
        starts = np.cumsum([0, *counts], dtype=np.int32)
        tensors = torch.arange(starts[-1]), torch.tensor(starts), torch.tensor(starts[1:])
        yield planner.plan(rows, starts, max(counts), *tensors, table[: len(rows)]), starts[-1]


def count_variants(has_heads, cache_dtype):
    """After the warm-up, and after the traffic."""
    variants = pretend_gpu(90, compiles=False)
    backends.kernel_for = lambda x: triton_backend
    planner = Planner(MOST_REQUESTS, 1 + DRAFTS, has_heads, True, torch.device("cpu"))
    k, v = torch.zeros(7, 2, 16, 128, dtype=cache_dtype).chunk(2, dim=3)
    scales = dict.fromkeys(("k_scale", "v_scale"), torch.ones(())) if k.itemsize == 1 else {}
    layers = [
        Layer(4, LayerSteering(rotation_on("cpu"), False, HEADS.weights[0]), **scales),
        Layer(4, LayerSteering(rotation_on("cpu"), True, HEADS.weights[0]), window=64, **scales),
        Layer(4, LayerSteering(None, False, HEADS.weights[0]), **scales),
    ]
    for layer in layers:
        planner.warm_up(layer, torch.bfloat16, k[:1], v[:1])
    ready = len(variants)
    for step, tokens in traffic(planner, 600):
        q = torch.zeros(tokens, 8, 64, dtype=torch.bfloat16)[:, :4]  # as split from k and v
        for layer in layers:
            step.run_layer(q, k, v, q.contiguous(), layer)
    print(ready, len(variants))


@pytest.mark.parametrize(("has_heads", "cache"), [("", "bfloat16"), ("heads", "float8_e4m3fn")])
def test_mixed_traffic_needs_no_new_variant(has_heads, cache):
    settings = {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, has_heads, cache]
    ready, later = map(int, subprocess.check_output(command, env=os.environ | settings).split())
    assert 0 < ready == later <= 24


if __name__ == "__main__":
    count_variants(bool(sys.argv[1]), getattr(torch, sys.argv[2]))
