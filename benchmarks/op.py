"""Times `biased_attention` against its peers in torch, in microseconds a call.

Each result is checked first. The calls walk over memory that is far larger than any cache. On a
GPU, fixed lengths are replayed as CUDA graphs, and growing ones are called from Python.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import harness
import peers
import torch
from peers import Call, Case


class Shape(NamedTuple):
    rows: int
    heads: int
    kv_heads: int
    keys: int
    size: int

    def __str__(self) -> str:
        return "x".join(map(str, self))

    @property
    def elements(self) -> int:
        """Of the keys and values together."""
        return 2 * self.rows * self.kv_heads * self.keys * self.size


SHAPES = {
    "cpu": [Shape(60, 12, 12, 512, 64), Shape(8, 32, 8, 4096, 128), Shape(32, 9, 3, 2048, 64)],
    "cuda": [
        *(Shape(rows, 32, 8, keys, 128) for rows in (32, 1) for keys in (512, 4096, 32768)),
        Shape(32, 16, 16, 4096, 64),  # after Llama-3-8B: GPT-2 Medium, Llama-2-7B and Qwen2.5-7B
        Shape(32, 32, 32, 4096, 128),
        Shape(32, 28, 4, 4096, 128),
    ],
}
MIDDLE = {"cpu": Shape(4, 32, 8, 1024, 128), "cuda": Shape(32, 32, 8, 2048, 128)}
DTYPES = {"cpu": [torch.float32, torch.bfloat16], "cuda": [torch.bfloat16]}
ROUND_BYTES = {"cpu": 4e8, "cuda": 1e9}  # what a timed round reads at least, in up to 128 calls
ROUNDS = 9
OURS, TRITON, UNBIASED = "lapa2", "lapa2, Triton", "flash, no bias"


class Bench:
    def __init__(self, device: str, dtype: torch.dtype, quick: bool) -> None:
        room = torch.cuda.mem_get_info()[0] // 4 if device == "cuda" else 2**30
        self._pool = torch.empty(
            (2**22 if quick else room) // dtype.itemsize, dtype=dtype, device=device
        )
        self._pool.normal_()
        self._device, self._next = device, 0
        self._round_bytes = 1 if quick else ROUND_BYTES[device]
        self._contenders = {
            OURS: peers.ours,
            **(
                {TRITON: functools.partial(peers.ours, backend="triton")}
                if device == "cuda"
                else {}
            ),
            **peers.biased(device),
            UNBIASED: peers.unbiased_flash,
        }

    def fits(self, shape: Shape) -> bool:
        return shape.elements <= len(self._pool)

    def fixed(self, shape: Shape, only_ours: bool = False) -> dict[str, float | None]:
        count = min(math.ceil(self._round_bytes / self._bytes(shape)), 128)
        rounds = {}
        for name, prepare in self._checked(shape, only_ours):
            rounds[name] = harness.as_one(
                [prepare(self._case(shape)) for _ in range(count)], self._device
            )
        return self._microseconds(harness.medians(rounds, ROUNDS, self._device), count)

    def growing(self, shape: Shape) -> dict[str, float | None]:
        """Each call has a length that none before it had."""
        shapes = [shape._replace(keys=shape.keys + n) for n in range(1, 3 + 2 * ROUNDS)]
        rounds = {}
        for name, prepare in self._checked(shape, only_ours=False):
            calls = iter([prepare(self._case(longer)) for longer in shapes])
            next(calls)(), next(calls)()  # a compiler may need two lengths to generalise
            rounds[name] = lambda calls=calls: next(calls)()
        return self._microseconds(harness.medians(rounds, 2 * ROUNDS, self._device), 1)

    def describe(self, shape: Shape) -> dict[str, object]:
        dtype = str(self._pool.dtype).removeprefix("torch.")
        return {"dtype": dtype, "shape": str(shape), "MB": self._bytes(shape) / 1e6}

    def _bytes(self, shape: Shape) -> int:
        return shape.elements * self._pool.itemsize

    def _microseconds(self, times: dict[str, float], calls: int) -> dict[str, float | None]:
        return {
            name: times[name] / calls * 1e6 if name in times else None for name in self._contenders
        }

    def _case(self, shape: Shape) -> Case:
        start = self._next if self._next + shape.elements <= len(self._pool) else 0
        self._next = start + shape.elements
        k, v = self._pool[start : self._next].view(2, shape.rows, shape.kv_heads, shape.keys, -1)
        q = k.new_empty(shape.rows, shape.heads, 1, shape.size).normal_(std=2.5)  # peaked
        bias = torch.randint(6, 10, (shape.rows,), device=q.device).float()  # exact in bfloat16
        return Case(q, k.detach(), v.detach(), bias)

    def _checked(
        self, shape: Shape, only_ours: bool
    ) -> Iterator[tuple[str, Callable[[Case], Call]]]:
        """The contenders that give the right result. A peer that fails is named, and left out."""
        case = self._case(shape)
        last = Case(*(tensor[-1:].double() for tensor in case))
        for name, prepare in [*self._contenders.items()][: 1 if only_ours else None]:
            bias = last.bias * (name != UNBIASED)
            expected = peers.masked_sdpa(peers.SDPBackend.MATH, last._replace(bias=bias))()
            try:
                out = prepare(case)()[-1].reshape(expected.shape)
                tolerance = 1e-3 if out.dtype == torch.float32 else 0.15
                torch.testing.assert_close(out.double(), expected, atol=tolerance, rtol=0)
            except Exception as error:
                if name in (OURS, TRITON):
                    raise
                harness.remark(f"{name} failed on {shape}: {error}")
            else:
                yield name, prepare


def speedups(times: dict[str, float | None]) -> dict[str, float | None]:
    ours, unbiased = times[OURS], times[UNBIASED]
    best = min(
        time for name, time in times.items() if time and name not in (OURS, TRITON, UNBIASED)
    )
    return {"vs best biased": best / ours, "vs no bias": unbiased and unbiased / ours}


def main() -> None:
    options, table = harness.arguments(__doc__), harness.Table()
    device, tiny = options.device, Shape(2, 4, 2, 64, 64)
    shapes, middle = ([tiny], tiny) if options.quick else (SHAPES[device], MIDDLE[device])
    torch._dynamo.config.recompile_limit = 64
    for dtype in DTYPES[device]:
        bench, gains = Bench(device, dtype, options.quick), []
        for shape in (
            middle,
            middle._replace(rows=10 * middle.rows),
            middle._replace(keys=10 * middle.keys),
        ):
            time = bench.fixed(shape, only_ours=True)[OURS]
            table.add({"lengths": "scaled", **bench.describe(shape), OURS: time})
        # Fresh compilations for each number of rows and heads: flex decodes only with static ones.
        for _, alike in itertools.groupby(shapes, lambda shape: shape._replace(keys=0)):
            torch.compiler.reset()
            for shape in filter(bench.fits, alike):
                times = bench.fixed(shape)
                gains.append(speedups(times)["vs best biased"])
                table.add({"lengths": "fixed", **bench.describe(shape), **times, **speedups(times)})
        torch.compiler.reset()
        times = bench.growing(middle)
        table.add({"lengths": "growing", **bench.describe(middle), **times, **speedups(times)})
        mean, name = statistics.geometric_mean(gains), bench.describe(middle)["dtype"]
        table.add({"dtype": name, "least gain": min(gains), "geometric mean gain": mean})


if __name__ == "__main__":
    with torch.no_grad():
        main()
