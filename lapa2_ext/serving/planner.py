"""From a continuous batch's spans to the calls of the op, once for all layers.

Triton compiles for each form of a call, which would stall every request. So a step takes one of a
few forms, and `warm_up` runs them all.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lapa2_ext.attention import formula
from lapa2_ext.attention.formula import Column
from lapa2_ext.control.heads import Role
from lapa2_ext.serving import biases
from lapa2_ext.serving.biases import MAX_FLOORS, MAX_SPANS
from lapa2_ext.serving.steps import Layer, OpCall, Step

_SPAN_COUNTS = (0, 4, MAX_SPANS)
_BY_REQUEST = ("spans", "span_q_mask")
_WARM_UP_KEYS = 1024  # enough for several splits, and so for the merge


class Planner:
    """A captured graph reads its arguments where they lay when it was captured. So those of a batch
    that only decodes go to buffers that stay, in their largest form."""

    def __init__(
        self,
        most_requests: int,
        max_query_len: int,
        has_heads: bool,
        captures: bool,
        device: torch.device,
    ) -> None:
        """`max_query_len` is that of a request that decodes: its token and its drafts."""
        self._max_query_len, self._has_heads, self._buffers = max_query_len, has_heads, {}
        self._filled: set[str] = set()  # the other buffers hold zeros
        if captures:
            shapes: dict[str, tuple[int, ...]] = {
                "bias": (MAX_SPANS,),
                "gain": (MAX_SPANS,),
                "shift": (),
                "floors": (MAX_FLOORS, 3),
            }
            if has_heads:
                shapes |= {"gate_inputs": (2,), "gate_gains": (len(Role), MAX_SPANS)}
            self._buffers = {
                x: torch.zeros(
                    most_requests * max_query_len, *y, device=device, dtype=torch.float32
                )
                for x, y in shapes.items()
            }
            self._buffers["spans"] = torch.zeros(
                most_requests, MAX_SPANS, 2, dtype=torch.int32, device=device
            )
            self._buffers["span_q_mask"] = self._buffers["spans"][..., 0].bool()

    def plan(
        self,
        rows: biases.Rows,
        starts: np.ndarray[Any, Any],
        max_query_len: int,
        positions: Tensor,
        query_start: Tensor,
        kv_len: Tensor,
        block_table: Tensor,
        lengths: np.ndarray[Any, Any] | None = None,
    ) -> Step:
        """`rows` are the requests' spans, [requests, MAX_SPANS, columns]. `starts` is the host's
        copy of `query_start`, and `lengths` its upper bound on `kv_len`. A padded batch ends in
        requests with no query or key."""
        requests, tokens = len(rows), len(positions)
        only_decodes = max_query_len <= self._max_query_len and tokens == requests * max_query_len
        # vLLM puts the requests that decode first.
        counts = np.diff(starts)
        queries = max_query_len if only_decodes else int(counts[0])
        decoding = requests if only_decodes else int(np.cumprod(counts == queries).sum())
        decoding *= 0 < queries <= self._max_query_len

        stays = only_decodes and bool(self._buffers)
        has_floor = rows[:, 0, Column.FLOOR].astype(bool)
        own = self._arguments(rows, stays, queries * only_decodes, positions, query_start)
        if stays:
            own, has_floor = self._in_buffers(own, requests, tokens), has_floor | True
        by_request = {"kv_len": kv_len, "block_table": block_table}
        by_request |= {name: own.pop(name) for name in _BY_REQUEST if name in own}
        shift, shifted = own.pop("shift", None), None
        if "span_q_mask" not in by_request:
            shift = None
        elif shift is not None and lengths is not None and not only_decodes:
            shifted = _on_device(_shifted_tokens(rows, starts, lengths), kv_len)
            shift = shift.index_select(0, shifted)

        def call(some: slice, their: range, slabs: int, **others: Tensor) -> OpCall:
            form = slabs, len(their) // slabs
            for name, x in own.items():
                if name != "floors" or has_floor[some].any():
                    others[name] = x[their.start : their.stop].view(*form, *x.shape[1:])
            others |= {name: x[some] for name, x in by_request.items()}
            return OpCall(their.start, *form, others)

        calls = [call(slice(decoding), range(decoding * queries), decoding)] if decoding else []
        for first, stop in _packed_parts(decoding, has_floor):
            if their := range(starts[first], starts[stop]):
                packed = query_start[first : stop + 1] - their.start
                calls.append(call(slice(first, stop), their, 1, query_start=packed))
        return Step(calls, None if shift is None else shift[:, None], shifted)

    def _arguments(
        self, rows: biases.Rows, stays: bool, queries: int, positions: Tensor, query_start: Tensor
    ) -> dict[str, Tensor]:
        """The op's, for each token or request. `queries` is each request's, or 0 if they differ."""
        used = rows[..., Column.STOP].any(axis=0).sum()
        if not used:
            if stays:
                return {}
            spans = query_start.new_empty(len(rows), 0, 2)
            return {"spans": spans, "bias": spans.new_empty(len(positions), 0, dtype=torch.float32)}
        n = MAX_SPANS if stays else next(count for count in _SPAN_COUNTS if count >= used)
        by_token = table = _on_device(rows[:, :n], positions)
        if queries > 1:
            by_token = table.repeat_interleave(queries, dim=0)
        elif not queries:
            token = torch.arange(len(positions), dtype=query_start.dtype, device=positions.device)
            owner = torch.searchsorted(query_start[1 : len(rows)], token, right=True)
            by_token = table.index_select(0, owner)
        length, floors = (positions[:, None] + 1).float(), rows[:, 0, Column.FLOOR].any()
        own = formula.op_arguments(
            by_token, length, MAX_FLOORS * int(floors), self._has_heads, True
        )
        own["spans"] = table[..., : Column.STOP + 1].int()
        if rows[..., Column.SHIFT].any():
            own["span_q_mask"] = table[..., Column.SHIFT] > 0
        return own

    def _in_buffers(self, own: dict[str, Tensor], requests: int, tokens: int) -> dict[str, Tensor]:
        """What a step lacks is zero, which takes no work unless the step before had it."""
        for name in self._filled - own.keys():
            self._buffers[name].zero_()
        self._filled = {*own}
        parts = {x: y[: requests if x in _BY_REQUEST else tokens] for x, y in self._buffers.items()}
        for name, x in own.items():
            parts[name].copy_(x)
        return parts

    def warm_up(self, layer: Layer, dtype: torch.dtype, k: Tensor, v: Tensor) -> None:
        """Runs a step of each form, which checks and compiles the kernels. It raises if none can
        serve. `k` and `v` need only one block."""
        table = torch.zeros(2, -(-_WARM_UP_KEYS // k.shape[2]), dtype=torch.int32)
        forms = [(0, 0, 0), *itertools.product(_SPAN_COUNTS[1:], (0, 1), (0, 1))]
        for (n, floor, shift), drafts in itertools.product(forms, range(self._max_query_len)):
            rows = np.zeros((2, MAX_SPANS, len(Column)), np.float32)
            rows[:, :n, [Column.STOP, Column.FLOOR, Column.SHIFT]] = 1, floor, shift
            counts = np.array([1 + drafts, 1 + self._max_query_len], np.int32)
            starts, tokens = np.cumsum([0, *counts], dtype=np.int32), int(counts.sum())
            tensors = torch.arange(tokens), *map(torch.from_numpy, (starts, counts)), table
            moved: list[Any] = [x.to(k.device) for x in tensors]
            step = self.plan(rows, starts, int(counts[1]), *moved)
            q = k.new_zeros(tokens, layer.heads, k.shape[3], dtype=dtype)
            step.run_layer(q, k, v, torch.empty_like(q), layer)


def _on_device(array: np.ndarray[Any, Any], like: Tensor) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return (tensor.pin_memory() if like.is_cuda else tensor).to(like.device, non_blocking=True)


def _shifted_tokens(
    rows: biases.Rows, starts: np.ndarray[Any, Any], lengths: np.ndarray[Any, Any]
) -> np.ndarray[Any, Any]:
    """Of a prompt, only the last few tokens are steered."""
    after = rows[..., Column.AFTER].min(axis=1, where=rows[..., Column.SHIFT] > 0, initial=np.inf)
    counts = np.diff(starts)
    firsts = starts[1:] - np.clip(lengths - after, 0, counts)
    return np.flatnonzero(np.arange(starts[-1]) >= np.repeat(firsts, counts))


def _packed_parts(first: int, has_floor: np.ndarray[Any, Any]) -> Iterator[tuple[int, int]]:
    """The requests from `first` on, in up to three runs. A floor costs each token of its call
    further passes and their scratch, so the first and last runs have none."""
    floors = first + np.flatnonzero(has_floor[first:])
    inner = (int(floors[0]), int(floors[-1]) + 1) if len(floors) else ()
    return itertools.pairwise(sorted({first, *inner, len(has_floor)}))
