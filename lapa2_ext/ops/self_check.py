"""The comparison with PyTorch that a kernel must pass before `backend="auto"` trusts it."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lapa2_ext.ops import lowering
from lapa2_ext.ops.inputs import FLOAT8, Inputs

FAILED = "the kernel failed its self-check"

# For the 16-bit types, a few units in the last place of an output near 2.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
_PREFILL_QUERIES = 24  # with three heads a group, they fill the tallest tile


class Form(NamedTuple):
    """What decides which machine code runs. A prefill's tall tiles use other instructions."""

    dtype: torch.dtype
    size: int
    is_decode: bool = True
    is_packed: bool = False
    is_float8: bool = False

    @classmethod
    def of(cls, x: Inputs) -> "Form":
        is_packed = x.query_start is not None
        return cls(x.q.dtype, x.q.shape[3], x.is_decode, is_packed, x.k.dtype == FLOAT8)


_verdicts: dict[tuple[ModuleType, torch.device, Form], str | None] = {}


def failure(backend: ModuleType, device: torch.device, form: Form) -> str | None:
    """How a backend's kernel of this form is wrong on `device`, or None.

    The first call for each waits for the device. Later ones return the remembered verdict.
    """
    key = (backend, device, form)
    if key not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "the kernel's first use fell inside a CUDA graph capture; warm up before it"
        generator = torch.Generator("cpu").manual_seed(0)  # leaves the user's random state alone
        with torch.device("cpu"):
            short, long = (_sample(keys, form, generator) for keys in (70, 800))
            long = _with_every_option(long, generator)
            if form.is_packed:
                short, long = _packed(short), _packed(long)
        _verdicts[key] = _compare(backend, short, device) or _compare(backend, long, device)
    return _verdicts[key]


def _sample(keys: int, form: Form, generator: torch.Generator) -> Inputs:
    queries = 1 if form.is_decode else _PREFILL_QUERIES
    q, k, v = (
        torch.randn(2, heads, positions, form.size, generator=generator, dtype=torch.float32)
        for heads, positions in ((6, queries), (2, keys), (2, keys))
    )
    scale = torch.tensor([0.7, 0.9], dtype=torch.float32) if form.is_float8 else None
    cached = FLOAT8 if form.is_float8 else form.dtype
    return Inputs(
        (2 * q).to(form.dtype),  # peaked: a flat softmax would let a broken kernel pass
        k.to(cached),
        v.to(cached),
        spans=torch.tensor([[[1, 4], [2, 30]], [[9, 20], [40, keys]]], dtype=torch.int32),
        bias=5 * torch.rand(2, 6, queries, 2, generator=generator, dtype=torch.float32) - 1,
        key_mask=torch.arange(keys) % 99 != torch.tensor([[2], [2]]),
        kv_len=torch.tensor([keys - 9, keys], dtype=torch.int32),
        return_share=True,
        k_scale=scale,
        v_scale=scale,
    )


def _with_every_option(x: Inputs, generator: torch.Generator) -> Inputs:
    """Paged, in blocks of 16, of which the rows share the first 20."""
    table = torch.randperm(x.keys // 8, generator=generator, dtype=torch.int32).view(2, -1)
    table[1, :20], queries = table[0, :20], x.q.shape[2]
    weights, inputs, gains = (
        torch.rand(shape, generator=generator, dtype=torch.float32) - 0.5
        for shape in ((6, 2, x.v.shape[3] + 1), (2, queries, 1), (2, queries, 2, 2))
    )
    k, v = (part.reshape(-1, 2, 16, part.shape[3]) for part in (x.k, x.v))
    return x._replace(
        k=k,
        v=v,
        kv_start=torch.tensor([0, 7], dtype=torch.int32),
        block_table=table,
        shared_prefix=320,
        floors=torch.tensor([0.3, 4, 1], dtype=torch.float32).repeat(2, queries, 1, 1),
        gate_weights=weights / 4,
        gate_inputs=inputs,
        gate_gains=gains,
        gain=torch.tensor([[1.3, 0.5], [0.8, 1.2]], dtype=torch.float32),
        span_q=x.q.flip(3),
        span_q_mask=torch.tensor([[True, False], [False, True]]),
    )


def _packed(x: Inputs) -> Inputs:
    """The first row gets 5 of the queries, and the second all the others."""
    axes = {"q": 2, "span_q": 2, "bias": 2, "floors": 1, "gate_inputs": 1, "gate_gains": 1}
    parts: dict[str, Any] = {
        name: torch.cat(part.split(1), dim=axis)
        for name, axis in axes.items()
        if (part := getattr(x, name)) is not None
    }
    query_start = torch.tensor([0, 5, 2 * x.q.shape[2]], dtype=torch.int32)
    return x._replace(**parts, query_start=query_start, shared_prefix=0)


def _compare(backend: ModuleType, x: Inputs, device: torch.device) -> str | None:
    moved = Inputs._make(item.to(device) if isinstance(item, Tensor) else item for item in x)
    try:
        results = [result.cpu() for result in backend.attend(moved)]
    except torch.OutOfMemoryError:
        raise  # no verdict on the kernel
    except Exception as error:  # Triton compiles here, and can fail in many ways
        return f"{FAILED} on {device}: {error}"
    # The reference runs on the CPU, where TF32 cannot blur it.
    for name, actual, expected in zip(
        ("output", "share"), results, lowering.attend(x), strict=True
    ):
        error_size = (actual.float() - expected.float()).abs().max().item()
        if not error_size <= _TOLERANCES[x.q.dtype]:  # NaN fails too
            return (
                f"{FAILED} on {device}: in {x.q.dtype}, "
                f"its {name} differs from PyTorch's by {error_size:.2g}"
            )
    return None
