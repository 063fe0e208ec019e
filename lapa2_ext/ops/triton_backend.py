"""The Triton kernels: loading them, what they take, and their launch plan.

The plan is that of csrc/kernels/plan.h, with tiles that grow for a prefill.
"""

import contextlib
import functools
import importlib
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lapa2_ext.ops.inputs import BLOCK_MULTIPLE, Inputs, as_int32, dense_rows, full_bias, scale_for
from lapa2_ext.ops.kernels import DTYPES

MAX_HEAD_SIZE, MAX_SPANS = 256, 32

_MIN_SPLIT_KEYS, _SINGLE_LAUNCH_KEYS, _MAX_SPLITS = 128, 512, 128
_PROGRAMS_PER_PROCESSOR = 3
_TILE_BYTES = 2**14  # of keys, and at most of queries: two stages then fit on every card


class Target(NamedTuple):
    resident: int  # the programs that run at once
    has_bfloat16: bool


@functools.cache
def module() -> ModuleType | str:
    """The kernels, or the reason why there are none."""
    try:
        return importlib.import_module("lapa2_ext.ops.triton_kernels")
    except ImportError as error:
        return f"Triton did not load ({error}); `pip install triton` adds it"


def device_obstacle(device: torch.device) -> str | None:
    kernels = module()
    if isinstance(kernels, str):
        return kernels
    if device.type == "cuda" or (device.type == "cpu" and kernels.INTERPRETED):
        return None
    return f"the tensors are on {device}; on a CPU, set TRITON_INTERPRET=1 before importing torch"


def obstacle(x: Inputs) -> str | None:
    """Why the kernel cannot take these inputs, or None if it can."""
    if reason := device_obstacle(x.q.device):
        return reason
    if x.q.dtype not in DTYPES:
        return f"the kernel does not take {x.q.dtype}"
    if (size := max(x.q.shape[3], x.v.shape[3])) > MAX_HEAD_SIZE:
        return f"head size {size} is above the kernel's {MAX_HEAD_SIZE}"
    if x.spans.shape[1] > MAX_SPANS:
        return f"{x.spans.shape[1]} spans are more than Triton's {MAX_SPANS}"
    if any(part.shape[3] > 1 and part.numel() and part.stride(3) != 1 for part in (x.k, x.v)):
        return "the kernel needs k and v with a last stride of 1"
    return None


@functools.cache
def target(device: torch.device) -> Target:
    if getattr(module(), "INTERPRETED", False):
        return Target(16, has_bfloat16=False)  # a small chip, so that modest shapes are split
    card = torch.cuda.get_device_properties(device)
    return Target(_PROGRAMS_PER_PROCESSOR * card.multi_processor_count, card.major >= 8)


def attend(x: Inputs) -> tuple[Tensor, Tensor]:
    kernels: Any = module()
    chip, (*vectors, _), n = target(x.q.device), x.q.shape, x.spans.shape[1]
    widens = x.q.dtype == torch.bfloat16 and not chip.has_bfloat16
    # Packed queries may leave tokens that no row has, and so no program writes.
    new = x.q.new_empty if x.query_start is None else x.q.new_zeros
    out = new(*vectors, x.v.shape[3], dtype=torch.float32 if widens else x.q.dtype)
    share = new(*vectors, n if x.return_share else 0, dtype=torch.float32)
    if not (x.q.numel() and x.keys and len(x.spans)):
        return out.zero_().to(x.q.dtype), share.zero_()

    tiles = _tiles(x, 4 if widens else x.q.itemsize)
    plan = _plan(x, tiles["VECTORS"], chip.resident)
    passes = 1 + (0 if x.floors is None else x.floors.shape[2])
    records = None
    if passes * plan.records > 1:
        records = new(*vectors, passes, plan.records, 2 + n + out.shape[3], dtype=torch.float32)
    results = {
        "out": out,
        "share": share if share.numel() else None,
        "sinks": None if x.sinks is None else x.sinks.float().contiguous(),
        "floors": x.floors.contiguous() if x.floors is not None and passes > 1 else None,
        "records": records,
        "record_count": plan.records,
        "queries": x.q.shape[2],
        "HEADS": x.q.shape[1],
        "FLOORS": passes - 1,
        "SPANS": n,
        "VALUE_SIZE": out.shape[3],
    }
    with torch.cuda.device(x.q.device) if x.q.is_cuda else contextlib.nullcontext():
        grid = (plan.programs, x.k.shape[1], passes)
        kernels.attend[grid](**_operands(x), **plan.arguments, **results, **tiles, WIDEN=widens)
        if records is not None:
            kernels.merge[(out.shape[:3].numel(),)](**results)
    return out.to(x.q.dtype), share


def _operands(x: Inputs) -> dict[str, Any]:
    q, span_q = dense_rows(x.q), None if x.span_q is None else dense_rows(x.span_q)
    mask = None if x.key_mask is None else dense_rows(x.key_mask)
    gates = {name: getattr(x, name) for name in ("gate_weights", "gate_inputs", "gate_gains")}
    positions = ("spans", "kv_start", "kv_len", "block_table", "query_start")
    return {
        **{"q": q, "k": x.k, "v": x.v, "key_mask": mask, "span_q": span_q},
        **_span_numbers("bias", x.bias, q),
        **_span_numbers("gain", x.gain, q),
        **{name: as_int32(getattr(x, name)) for name in positions},
        **{name: None if part is None else part.contiguous() for name, part in gates.items()},
        "q_strides": q.stride()[:3],
        "k_strides": x.k.stride()[:3],
        "v_strides": x.v.stride()[:3],
        "span_q_strides": None if span_q is None else span_q.stride()[:3],
        "span_q_mask": None if x.span_q_mask is None else x.span_q_mask.contiguous(),
        "mask_stride": 0 if mask is None else mask.stride(0),
        "rows": len(x.spans),
        "keys": x.keys,
        "pool": len(x.k),
        "scale": float(scale_for(q, x.scale)),
        "softcap": x.softcap and float(x.softcap),
        "window": x.window or None,
        "GROUP": q.shape[1] // x.k.shape[1],
        "SIZE": q.shape[3],
        "BLOCK_SIZE": 0 if x.block_table is None else x.k.shape[2],
        "GATES": 0 if x.gate_weights is None else x.gate_weights.shape[1],
        "GATE_INPUTS": 0 if x.gate_inputs is None else x.gate_inputs.shape[2],
    }


def _span_numbers(name: str, given: Tensor | None, q: Tensor) -> dict[str, Any]:
    if given is None:
        return {name: None, f"{name}_strides": None}
    full = full_bias(dense_rows(given)).expand(-1, *q.shape[1:3], -1)
    strides = (full.stride(0) if len(full) > 1 else 0, *full.stride()[1:3])
    return {name: full, f"{name}_strides": strides}


def _tiles(x: Inputs, itemsize: int) -> dict[str, int]:
    def power_of_two(least: int) -> int:
        return max(1 << (least - 1).bit_length(), 16)

    most = _TILE_BYTES // (power_of_two(max(x.q.shape[3], x.v.shape[3])) * itemsize)
    vectors = x.q.shape[:3].numel() // (len(x.spans) * x.k.shape[1])  # of a row's KV head
    room = most if x.span_q is None else max(most // 2, 16)  # the two queries share a tile's bytes
    return {
        "VECTORS": min(power_of_two(vectors), room, 64),
        "KEYS": min(most, 64),
        "num_warps": 4,
        "num_stages": 3 if itemsize == 2 else 2,
    }


class _Plan(NamedTuple):
    programs: int  # for one KV head and pass
    records: int  # of one vector, in one pass
    arguments: dict[str, int]


def _plan(x: Inputs, tile: int, resident: int) -> _Plan:
    rows, kv_heads = len(x.spans), x.k.shape[1]
    vectors, together = x.q.shape[1] // kv_heads * x.q.shape[2], x.shared_rows or rows
    shared = x.shared_prefix // BLOCK_MULTIPLE * BLOCK_MULTIPLE
    shared = shared if together > 1 and x.query_start is None else 0
    own_tiles = rows * -(-vectors // tile) if x.query_start is None else vectors // tile + rows
    shared_tiles = rows // together * -(-together * vectors // tile)
    work = kv_heads * (own_tiles * (x.keys - shared) + shared_tiles * shared)

    def splits_of(keys: int) -> int:
        return max(min(resident * keys // work, keys // _MIN_SPLIT_KEYS, _MAX_SPLITS), 1)

    splits = splits_of(x.keys - shared) if x.keys > _SINGLE_LAUNCH_KEYS else 1
    shared_splits = splits_of(shared) if shared else 0
    arguments = {"splits": splits, "shared_keys": shared, "shared_rows": together}
    arguments["shared_programs"] = shared_tiles * shared_splits
    programs = own_tiles * splits + shared_tiles * shared_splits
    return _Plan(programs, splits + shared_splits, arguments)
