"""The arguments of one attention call, and their checks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    """In the order of the op's schema. `biased_attention` describes all but these, which are
    not public. The floors and gates let `HeadFloor` and calibrated heads run in one launch.

    floors: float32 [rows, queries, m, 3], for the first m spans, which must not overlap. Each is
        (share, most, boost): where the span's share p is below `share`, its bias grows by
        boost * min(ln(share / p), most).
    gate_weights: float32 [heads, gates, value size + extra]. A gate is their product with the
        query's own value vector, RMS-normalised, and its `gate_inputs`, [rows, queries, extra].
    gate_gains: float32 [rows, queries, gates, n]: how much of each gate each span's bias gets.
    window: the most keys that a query sees.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    spans: Tensor
    bias: Tensor
    key_mask: Tensor | None = None
    kv_len: Tensor | None = None
    scale: float | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    return_share: bool = False
    backend: str = "auto"
    kv_start: Tensor | None = None
    block_table: Tensor | None = None
    query_start: Tensor | None = None
    shared_prefix: int = 0
    shared_rows: int | None = None
    floors: Tensor | None = None
    gate_weights: Tensor | None = None
    gate_inputs: Tensor | None = None
    gate_gains: Tensor | None = None
    window: int | None = None
    gain: Tensor | None = None
    span_q: Tensor | None = None
    span_q_mask: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    @property
    def is_decode(self) -> bool:
        return self.query_start is None and self.q.shape[2] <= MAX_DECODE_QUERIES

    @property
    def keys(self) -> int:
        """The most that a row can hold."""
        return self.k.shape[2] * (1 if self.block_table is None else self.block_table.shape[1])


class LayerTensors(NamedTuple):
    """The inputs in which a model's layers differ, each with a last stride of 1."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor
    gain: Tensor | None
    span_q: Tensor | None
    sinks: Tensor | None  # float32
    gate_weights: Tensor | None  # contiguous
    k_scale: Tensor | None
    v_scale: Tensor | None

    @classmethod
    def of(cls, x: Inputs) -> "LayerTensors":
        gain, span_q = (None if part is None else dense_rows(part) for part in (x.gain, x.span_q))
        sinks = None if x.sinks is None else x.sinks.float().contiguous()
        others = sinks, contiguous(x.gate_weights), x.k_scale, x.v_scale
        return cls(dense_rows(x.q), x.k, x.v, dense_rows(x.bias), gain, span_q, *others)


# The compiled kernels are built for decoding: they read the cache again for every few queries.
MAX_DECODE_QUERIES = 16
FLOAT8 = torch.float8_e4m3fn
KERNEL_SPANS = 8  # the most in a row that every kernel takes
BLOCK_MULTIPLE = 16  # the kernels read so many keys from one address
LONG_SPLIT_KEYS = 4096  # a row gets a further split for each so many keys; see plan.h
GATE_EPSILON = 1e-6  # under the root of the mean square
MAX_FLOOR_BIAS = 60  # a share of 0 asks for an infinite one

_INTEGERS = (torch.int32, torch.int64)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_FLOAT32, _BOOL = (torch.float32,), (torch.bool,)
_ANY = -1


def check(x: Inputs) -> None:
    """Raise ValueError for inputs that no backend takes. Reads no tensor's contents."""
    q_shape, k_shape, v_shape, device = x.q.shape, x.k.shape, x.v.shape, x.q.device
    if not len(q_shape) == len(k_shape) == len(v_shape) == 4:
        raise ValueError(
            "q, k and v must be [rows, heads, positions, size], but have shapes "
            f"{list(q_shape)}, {list(k_shape)} and {list(v_shape)}"
        )
    (slabs, heads, queries, size), (pool, kv_heads, block_size, _) = q_shape, k_shape
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q's {heads} heads are not a multiple of k's {kv_heads}")
    if size == 0:
        raise ValueError("the head size is 0")
    if x.spans.dim() != 3:
        raise ValueError(f"spans must be [rows, n, 2], but has shape {list(x.spans.shape)}")
    rows, n, _ = x.spans.shape

    def require(name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> None:
        if (tensor := getattr(x, name)) is None:
            return
        if tensor.shape != shape and not _fits(tensor.shape, shape):
            wanted = str(list(shape)).replace(str(_ANY), "any")
            raise ValueError(f"{name} must have shape {wanted}, not {list(tensor.shape)}")
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
        if tensor.device != device:
            raise ValueError(f"{name} is on device {tensor.device}, but q is on {device}")

    if x.query_start is None:
        rows = slabs
    elif slabs != 1:
        raise ValueError(
            f"with query_start, q must be [1, heads, tokens, size], not {list(q_shape)}"
        )
    if x.block_table is None:
        pool = rows
    else:
        require("block_table", (rows, _ANY), _INTEGERS)
        _check_pages(x, pool, block_size)
    own = (x.q.dtype,)
    forms = {4: (slabs, heads, queries, n), 3: (slabs, queries, n)}
    wide = (*_FLOAT32, *own) if own == (torch.float64,) else _FLOAT32
    require("q", q_shape, _FLOATS)
    require("k", (pool, kv_heads, block_size, size), (*own, FLOAT8))
    require("v", (pool, kv_heads, block_size, v_shape[3]), (x.k.dtype,))
    for name, scale in (("k_scale", x.k_scale), ("v_scale", x.v_scale)):
        if scale is not None and x.k.dtype != FLOAT8:
            raise ValueError(f"{name} needs k and v in {FLOAT8}, but they are {x.k.dtype}")
        if scale is not None:
            require(name, scale.shape if scale.numel() == 1 else (kv_heads,), _FLOAT32)
    require("spans", (rows, n, 2), _INTEGERS)
    require("bias", forms.get(x.bias.dim(), (rows, n)), wide)
    if x.gain is not None:
        require("gain", forms.get(x.gain.dim(), (rows, n)), wide)
    require("span_q", q_shape, own)
    require("span_q_mask", (rows, n), _BOOL)
    if x.span_q is None and x.span_q_mask is not None:
        raise ValueError("span_q_mask needs span_q")
    require("key_mask", (rows, x.keys), _BOOL)
    require("kv_start", (rows,), _INTEGERS)
    require("kv_len", (rows,), _INTEGERS)
    require("query_start", (rows + 1,), _INTEGERS)
    require("sinks", (heads,), _FLOATS)
    require("floors", (slabs, queries, _ANY, 3), _FLOAT32)
    if x.floors is not None and x.floors.shape[2] > n:
        raise ValueError(f"{x.floors.shape[2]} floors are more than the {n} spans")
    if x.gate_weights is not None:
        if x.gate_inputs is None or x.gate_gains is None:
            raise ValueError("gate_weights need gate_inputs and gate_gains")
        require("gate_inputs", (slabs, queries, _ANY), _FLOAT32)
        require("gate_weights", (heads, _ANY, v_shape[3] + x.gate_inputs.shape[2]), _FLOAT32)
        require("gate_gains", (slabs, queries, x.gate_weights.shape[1], n), _FLOAT32)

    if not 0 <= x.shared_prefix <= x.keys:
        raise ValueError(f"shared_prefix must lie between 0 and {x.keys}, not {x.shared_prefix}")
    if x.shared_rows is not None and (x.shared_rows < 1 or rows % x.shared_rows):
        raise ValueError(f"shared_rows must divide the {rows} rows, but is {x.shared_rows}")
    if x.scale is not None and not math.isfinite(x.scale):
        raise ValueError(f"scale must be finite, not {x.scale}")
    if x.softcap is not None and not 0 < x.softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, not {x.softcap}")


def _fits(shape: torch.Size, wanted: tuple[int, ...]) -> bool:
    pairs = zip(shape, wanted, strict=True)
    return len(shape) == len(wanted) and all(b in (a, _ANY) for a, b in pairs)


def _check_pages(x: Inputs, pool: int, block_size: int) -> None:
    if x.kv_len is None:
        raise ValueError("a block_table needs kv_len, since a row need not fill its blocks")
    if block_size == 0 or block_size % BLOCK_MULTIPLE:
        raise ValueError(f"the block size must be a multiple of {BLOCK_MULTIPLE}, not {block_size}")
    if pool == 0:
        raise ValueError("with a block_table, k and v must hold at least one block")


def as_int32(positions: Tensor | None) -> Tensor | None:
    """Contiguous. What does not fit stays out of every range."""
    if positions is None:
        return None
    if positions.dtype != torch.int32:
        positions = positions.clamp(-1, 2**31 - 1).int()
    return positions.contiguous()


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def full_bias(bias: Tensor) -> Tensor:
    """Any form of the bias or the gain as [rows, heads or 1, queries or 1, n]."""
    return bias[(slice(None), *[None] * (4 - bias.dim()))]


def scale_for(q: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale
