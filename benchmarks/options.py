"""Times each option of the op against a plain call, in microseconds: paging, a shared prefix, a
window, floors, gates, a gain with a shifted query, and FP8. Each result is checked first."""

import argparse
import functools
import math
import timeit

import harness
import torch
from op import DTYPES, ROUND_BYTES, Shape

import lapa2_ext
from lapa2_ext.ops.attention import call_op
from lapa2_ext.ops.inputs import FLOAT8, Inputs

SHAPES = {
    "cpu": [Shape(16, 32, 8, 2176, 128), Shape(16, 12, 12, 2176, 64)],
    "cuda": [
        Shape(16, 32, 8, 2176, 128),
        Shape(16, 32, 32, 2176, 128),
        Shape(64, 32, 8, 8320, 128),
    ],
}
BACKENDS = {"cpu": ["cpu"], "cuda": ["cuda", "triton"]}
OWN_KEYS, BLOCK = 128, 16  # the rest of a row's keys can be shared


def plain(shape: Shape, dtype: torch.dtype, backend: str) -> Inputs:
    rows, heads, kv_heads, keys, size = shape
    k, v = torch.randn(2, rows, kv_heads, keys, size, dtype=dtype)
    for part in (k, v):
        part[1:, :, :-OWN_KEYS] = part[:1, :, :-OWN_KEYS]
    q = 2.5 * torch.randn(rows, heads, 1, size, dtype=dtype)
    spans = torch.tensor([0, 16], dtype=torch.int32).repeat(rows, 1, 1)
    kv_len = torch.full((rows,), keys, dtype=torch.int32)
    return Inputs(q, k, v, spans, torch.ones(rows, 1), kv_len=kv_len, backend=backend)


def paged(x: Inputs, side_by_side: bool) -> Inputs:
    """The blocks lie in a random order. vLLM keeps each key beside its value."""
    order = torch.randperm(len(x.k) * x.keys // BLOCK)
    k, v = (part.unflatten(2, (-1, BLOCK)).transpose(1, 2).flatten(0, 1)[order] for part in x[1:3])
    k, v = torch.cat([k, v], dim=3).chunk(2, dim=3) if side_by_side else (k, v)
    return x._replace(k=k, v=v, block_table=order.argsort().view(len(x.k), -1).int())


def variants(x: Inputs) -> dict[str, Inputs]:
    (rows, heads, _, size), own = x.q.shape, x._replace(k=x.k.clone(), v=x.v.clone())
    rule = {"gain": torch.full((rows, 1), 1.5), "span_q": x.q.flip(3)}
    return {
        "plain": x,
        **(
            {"FP8": x._replace(k=x.k.to(FLOAT8), v=x.v.to(FLOAT8))} if x.backend == "triton" else {}
        ),
        "gain and shifted query": x._replace(**rule),
        "paged": paged(x, side_by_side=False),
        "paged as in vLLM": paged(x, side_by_side=True),
        "shared prefix": own._replace(shared_prefix=x.keys - OWN_KEYS),
        "shared prefix with both": x._replace(shared_prefix=x.keys - OWN_KEYS, **rule),
        "last quarter": own._replace(kv_start=x.kv_len * 3 // 4),
        "floor": x._replace(floors=torch.tensor([0.3, 5, 1]).repeat(rows, 1, 1, 1)),
        "gates": x._replace(
            gate_weights=torch.randn(heads, 3, size + 2) / 20,
            gate_inputs=torch.ones(rows, 1, 2),
            gate_gains=torch.ones(rows, 1, 3, 1),
        ),
    }


def compare(
    shape: Shape, dtype: torch.dtype, backend: str, options: argparse.Namespace
) -> dict[str, float]:
    # So many copies that even what a shared prefix reads is out of the processor's cache by then.
    least = shape.elements * dtype.itemsize * (1 / shape.rows + OWN_KEYS / shape.keys)
    copies = 1 if options.quick else min(math.ceil(ROUND_BYTES[options.device] / least), 6)
    cases, rounds = [variants(plain(shape, dtype, backend)) for _ in range(copies)], {}
    for name, x in cases[0].items():
        expected = call_op(x._replace(backend="torch"))[0]
        torch.testing.assert_close(
            call_op(x)[0], expected, atol=1e-4 if dtype == torch.float32 else 4e-2, rtol=0
        )
        calls = [functools.partial(call_op, case[name]) for case in cases]
        rounds[name] = harness.as_one(calls * (4 if x.q.is_cuda else 1), options.device)
    calls_a_round = copies * (4 if options.device == "cuda" else 1)
    times = harness.medians(rounds, 7, options.device)
    return {name: time / calls_a_round * 1e6 for name, time in times.items()}


def host_time(backend: str, device: str) -> float:
    """Of a call with next to nothing to compute."""
    with torch.device(device):
        x = plain(Shape(1, 1, 1, OWN_KEYS + BLOCK, 8), torch.float32, backend)
    options = {"spans": x.spans, "bias": x.bias, "kv_len": x.kv_len // 9, "backend": backend}
    call = functools.partial(lapa2_ext.biased_attention, x.q, x.k, x.v, **options)
    return min(timeit.repeat(call, number=200, repeat=7)) / 200 * 1e6


def main() -> None:
    options, table = harness.arguments(__doc__), harness.Table()
    for backend in BACKENDS[options.device]:
        for dtype in DTYPES[options.device]:
            for shape in [Shape(2, 4, 2, 256, 64)] if options.quick else SHAPES[options.device]:
                case = {"backend": backend, "dtype": str(dtype)[6:], "shape": str(shape)}
                with torch.device(options.device):
                    table.add(case | compare(shape, dtype, backend, options))
    for backend in BACKENDS[options.device]:
        table.add({"backend": backend, "on the host": host_time(backend, options.device)})


if __name__ == "__main__":
    with torch.no_grad():
        main()
