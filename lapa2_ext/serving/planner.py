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
        if captures:
            shapes = {
                "bias": (MAX_SPANS,),
                "gain": (MAX_SPANS,),
                "shift": (),
                "floors": (MAX_FLOORS, 3),
                "gate_inputs": (2,),
                "gate_gains": (len(Role), MAX_SPANS),
            }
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
    ) -> Step:
        """`rows` are the requests' spans, [requests, MAX_SPANS, columns], and `starts` is
        the host's copy of `query_start`. A padded batch ends in requests with no query or key."""
        requests, tokens = len(rows), len(positions)
        only_decodes = max_query_len <= self._max_query_len and tokens == requests * max_query_len
        # vLLM puts the requests that decode first.
        counts = np.diff(starts)
        queries = max_query_len if only_decodes else int(counts[0])
        decoding = requests if only_decodes else int(np.cumprod(counts == queries).sum())
        decoding *= 0 < queries <= self._max_query_len

        stays = only_decodes and bool(self._buffers)
        used = MAX_SPANS if stays else rows[..., Column.STOP].any(axis=0).sum()
        n = next(count for count in _SPAN_COUNTS if count >= used)
        has_floor = rows[:, 0, Column.FLOOR].astype(bool) | stays
        table = torch.from_numpy(np.ascontiguousarray(rows[:, :n]))
        table = table.pin_memory().to(kv_len.device, non_blocking=True) if kv_len.is_cuda else table
        if only_decodes:
            by_token = table.repeat_interleave(queries, dim=0) if queries > 1 else table
        else:
            token = torch.arange(tokens, dtype=query_start.dtype, device=kv_len.device)
            owner = torch.searchsorted(query_start[1:requests], token, right=True)
            by_token = table.index_select(0, owner)
        length, floors = (positions[:, None] + 1).float(), MAX_FLOORS * bool(has_floor.any())
        own = formula.op_arguments(by_token, length, floors, self._has_heads and n > 0, n > 0)
        own["spans"] = table[..., : Column.STOP + 1].int()
        if stays or rows[..., Column.SHIFT].any():
            own["span_q_mask"] = table[..., Column.SHIFT] > 0
        if stays:
            own = {name: self._buffers[name][: len(x)].copy_(x) for name, x in own.items()}
        by_request = {"kv_len": kv_len, "block_table": block_table}
        by_request |= {name: own.pop(name) for name in ("spans", "span_q_mask") if name in own}
        shift = own.pop("shift")[:, None] if n else None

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
        return Step(calls, shift if "span_q_mask" in by_request else None)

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
            step = self.plan(rows, starts, int(counts[1]), *(x.to(k.device) for x in tensors))
            q = k.new_zeros(tokens, layer.heads, k.shape[3], dtype=dtype)
            step.run_layer(q, k, v, torch.empty_like(q), layer)


def _packed_parts(first: int, has_floor: np.ndarray[Any, Any]) -> Iterator[tuple[int, int]]:
    """The requests from `first` on, in up to three runs. A floor costs each token of its call
    further passes and their scratch, so the first and last runs have none."""
    floors = first + np.flatnonzero(has_floor[first:])
    inner = (int(floors[0]), int(floors[-1]) + 1) if len(floors) else ()
    return itertools.pairwise(sorted({first, *inner, len(has_floor)}))
