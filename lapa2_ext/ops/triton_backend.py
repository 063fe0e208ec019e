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

from lapa2_ext.ops.inputs import (
    BLOCK_MULTIPLE,
    FLOAT8,
    LONG_SPLIT_KEYS,
    Inputs,
    LayerTensors,
    as_int32,
    contiguous,
    dense_rows,
    full_bias,
    scale_for,
)
from lapa2_ext.ops.kernels import DTYPES

MAX_HEAD_SIZE, MAX_SPANS = 256, 32

_MIN_SPLIT_KEYS, _SINGLE_LAUNCH_KEYS, _MAX_SPLITS = 128, 512, 128
_MAX_LONG_SPLITS, _MAX_WAVES = 8, 16
_PROGRAMS_PER_PROCESSOR = 3
_LEAST_ROW_BITS = 12  # one variant of the packed kernel serves up to 4,095 rows
_TILE_BYTES = 2**14  # of keys, and at most of queries: two stages then fit on every card


class Target(NamedTuple):
    resident: int  # the programs that run at once
    capability: tuple[int, int]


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


def unsupported_reason(x: Inputs) -> str | None:
    """Why the kernel cannot take these inputs, or None if it can."""
    if reason := device_obstacle(x.q.device):
        return reason
    if x.q.dtype not in DTYPES:
        return f"the kernel does not take {x.q.dtype}"
    if x.k.dtype == FLOAT8 and x.q.is_cuda and target(x.q.device).capability < (8, 9):
        return f"Triton takes {FLOAT8} only from compute capability 8.9 on"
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
        return Target(16, (7, 5))  # a small chip, so that modest shapes are split
    card = torch.cuda.get_device_properties(device)
    return Target(_PROGRAMS_PER_PROCESSOR * card.multi_processor_count, (card.major, card.minor))


def attend(x: Inputs) -> tuple[Tensor, Tensor]:
    # Packed queries may leave tokens that no row has, and so no program writes.
    new = x.q.new_empty if x.query_start is None else x.q.new_zeros
    out = new(*x.q.shape[:3], x.v.shape[3])
    share = new(*x.q.shape[:3], x.spans.shape[1] * x.return_share, dtype=torch.float32)
    if not (x.q.numel() and x.keys and len(x.spans)):
        return out.zero_(), share.zero_()
    Launch(x)(LayerTensors.of(x), out, share if share.numel() else None)
    return out, share


class Launch:
    """The plan and the arguments of the calls that differ from `x` only in a layer's tensors."""

    def __init__(self, x: Inputs) -> None:
        chip, n, size = target(x.q.device), x.spans.shape[1], x.v.shape[3]
        self._widens = x.q.dtype == torch.bfloat16 and chip.capability < (8, 0)
        tiles = _tiles(x, 4 if self._widens else x.q.itemsize, chip)
        plan = _plan(x, tiles["VECTORS"], chip.resident)
        passes = 1 + (0 if x.floors is None else x.floors.shape[2])
        self._grid, self._vectors = (plan.programs, x.k.shape[1], passes), x.q.shape[:3].numel()
        floats = self._vectors * passes * plan.records * (2 + n + size)
        self._floats = floats if passes * plan.records > 1 else 0  # of the records
        self._new = torch.empty if x.query_start is None else torch.zeros
        self._for_both = {
            "floors": x.floors.contiguous() if x.floors is not None and passes > 1 else None,
            "records": x.bias.new_empty(1, dtype=torch.float32),  # unused, but of the same type
            "record_count": plan.records,
            "queries": x.q.shape[2],
            "HEADS": x.q.shape[1],
            "FLOORS": passes - 1,
            "SPANS": n,
            "VALUE_SIZE": size,
        }
        self._for_attend = _operands(x) | plan.arguments | tiles | {"WIDEN": self._widens}

    def __call__(self, own: LayerTensors, out: Tensor, share: Tensor | None = None) -> None:
        kernels: Any = module()
        wide = out.float() if self._widens else out
        both = {"out": wide, "out_strides": wide.stride()[:3], "share": share, **self._for_both}
        if self._floats:  # not kept, since a captured graph needs memory of its own
            both["records"] = self._new(self._floats, dtype=torch.float32, device=out.device)
        with torch.cuda.device(out.device) if out.is_cuda else contextlib.nullcontext():
            kernels.attend[self._grid](*own, **self._for_attend, **both)
            if self._floats:
                kernels.merge[(self._vectors,)](own.sinks, **both)
        if self._widens:
            out.copy_(wide)


def _operands(x: Inputs) -> dict[str, Any]:
    mask, rows = None if x.key_mask is None else dense_rows(x.key_mask), len(x.spans)
    positions = ("spans", "kv_start", "kv_len", "block_table", "query_start")
    return {
        **_span_strides("bias", x.bias),
        **_span_strides("gain", x.gain),
        **{name: as_int32(getattr(x, name)) for name in positions},
        **{name: contiguous(getattr(x, name)) for name in ("gate_inputs", "gate_gains")},
        "q_strides": dense_rows(x.q).stride()[:3],
        "k_strides": x.k.stride()[:3],
        "v_strides": x.v.stride()[:3],
        "k_scale_stride": _step(x.k_scale),
        "v_scale_stride": _step(x.v_scale),
        "span_q_strides": None if x.span_q is None else dense_rows(x.span_q).stride()[:3],
        "span_q_mask": contiguous(x.span_q_mask),
        "key_mask": mask,
        "mask_stride": 0 if mask is None else mask.stride(0),
        "rows": rows,
        "keys": x.keys,
        "pool": len(x.k),
        "scale": float(scale_for(x.q, x.scale)),
        "softcap": x.softcap and float(x.softcap),
        "window": min(x.window or x.keys, x.keys),
        "GROUP": x.q.shape[1] // x.k.shape[1],
        "SIZE": x.q.shape[3],
        "BLOCK_SIZE": 0 if x.block_table is None else x.k.shape[2],
        "GATES": 0 if x.gate_weights is None else x.gate_weights.shape[1],
        "GATE_INPUTS": 0 if x.gate_inputs is None else x.gate_inputs.shape[2],
        "ROW_BITS": 0 if x.query_start is None else max(rows.bit_length(), _LEAST_ROW_BITS),
    }


def _step(x: Tensor | None, axis: int = 0) -> int:
    """A stride that broadcasts."""
    return 0 if x is None or not x.dim() or x.shape[axis] == 1 else x.stride(axis)


def _span_strides(name: str, given: Tensor | None) -> dict[str, int]:
    """Each is an argument of its own, since Triton specialises on all numbers in a tuple."""
    full = None if given is None else full_bias(dense_rows(given))
    return {f"{name}_{x}": _step(full, axis) for axis, x in enumerate(("row", "head", "query"))}


def _tiles(x: Inputs, itemsize: int, chip: Target) -> dict[str, int]:
    def power_of_two(least: int) -> int:
        return max(1 << (least - 1).bit_length(), 16)

    most = _TILE_BYTES // (power_of_two(max(x.q.shape[3], x.v.shape[3])) * itemsize)
    # Turing has no room for two whole tiles of queries. Hopper's wgmma needs them whole.
    room = most if x.span_q is None or chip.capability >= (8, 0) else max(most // 2, 16)
    if x.query_start is None:
        room = min(room, power_of_two(x.q.shape[1] // x.k.shape[1] * x.q.shape[2]))
    side = 64 if chip.capability >= (8, 0) else 32  # without tensor cores, larger tiles spill
    return {
        "VECTORS": min(room, side),
        "KEYS": min(most, side),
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
    arguments = {"least_splits": splits, "shared_keys": shared, "shared_rows": together}
    if x.query_start is None:  # a prefill's tiles are many, and its records would be large
        for_long_rows = min((x.keys - shared) // LONG_SPLIT_KEYS, _MAX_LONG_SPLITS)
        splits = max(splits, min(for_long_rows, _MAX_WAVES * resident // (own_tiles * kv_heads)))
    shared_splits = splits_of(shared) if shared else 0
    arguments["splits"] = splits
    arguments["shared_programs"] = shared_tiles * shared_splits
    programs = own_tiles * splits + shared_tiles * shared_splits
    return _Plan(programs, splits + shared_splits, arguments)
