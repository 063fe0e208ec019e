"""One step of a continuous batch: its biases, worked out once, and each layer's attention."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lapa2_ext.attention import formula
from lapa2_ext.attention.formula import Column
from lapa2_ext.attention.rotation import Rewind, Rotation
from lapa2_ext.control.heads import Role
from lapa2_ext.control.rule_gain import Band
from lapa2_ext.ops import attention
from lapa2_ext.ops.backends import MAX_DECODE_QUERIES
from lapa2_ext.ops.inputs import Inputs
from lapa2_ext.serving import biases
from lapa2_ext.serving.biases import MAX_FLOORS, MAX_SPANS


@dataclass(frozen=True)
class OpCall:
    """Consecutive requests that one call of the op serves."""

    tokens: slice
    slabs: int  # its requests if they decode; 1 if their queries are packed
    arguments: dict[str, Tensor]
    rewinds: dict[Rotation, Rewind] = field(default_factory=dict)  # worked out once for all layers

    def attend(
        self,
        q: Tensor,
        out: Tensor,
        has_floors: bool,
        band: Band,
        rotation: Rotation | None,
        **of_layer: Any,
    ) -> None:
        """`q` and `out` are the whole step's, [tokens, heads, size]."""
        arguments: dict[str, Any] = self.arguments | of_layer
        if not has_floors:
            arguments.pop("floors", None)
        if "gate_gains" not in arguments:
            arguments.pop("gate_weights")
        q, out = (x[self.tokens].unflatten(0, (self.slabs, -1)).transpose(1, 2) for x in (q, out))
        if "gain" in arguments:
            arguments |= {name: arguments[name][:, :, band] for name in ("bias", "gain")}
        distance, is_near = arguments.pop("distance", None), arguments.pop("is_near", None)
        if is_near is not None and rotation is not None and band.sees_from_near:
            arguments |= {"span_q": self._rewind(rotation, distance)(q), "span_q_mask": is_near}
        out.copy_(attention.attend(Inputs(q, **arguments))[0])

    def _rewind(self, rotation: Rotation, distance: Tensor) -> Rewind:
        if rotation not in self.rewinds:
            self.rewinds[rotation] = rotation.back(distance[:, None])
        return self.rewinds[rotation]


class Planner:
    """A captured graph reads its arguments where they lay when it was captured. So those of a batch
    that only decodes go to buffers that stay, in their largest form."""

    def __init__(
        self, most_requests: int, has_heads: bool, captures: bool, device: torch.device
    ) -> None:
        self._has_heads, self._buffers = has_heads, {}
        if captures:
            tokens = most_requests * MAX_DECODE_QUERIES
            shapes = {
                "bias": (len(Band), MAX_SPANS),
                "gain": (len(Band), MAX_SPANS),
                "distance": (),
                "floors": (MAX_FLOORS, 3),
                "gate_inputs": (2,),
                "gate_gains": (len(Role), MAX_SPANS),
            }
            self._buffers = {
                x: torch.zeros(tokens, *y, device=device, dtype=torch.float32)
                for x, y in shapes.items()
            }
            self._buffers["spans"] = torch.zeros(
                most_requests, MAX_SPANS, 2, dtype=torch.int32, device=device
            )
            self._buffers["is_near"] = self._buffers["spans"][..., 0].bool()

    def plan(
        self,
        rows: biases.Rows,
        starts: np.ndarray[Any, Any],
        most_queries: int,
        positions: Tensor,
        query_start: Tensor,
        kv_len: Tensor,
        block_table: Tensor,
    ) -> list[OpCall]:
        """`rows` are the requests' spans, [requests, MAX_SPANS, columns], and `starts` is
        the host's copy of `query_start`. A padded batch ends in requests with no query or key."""
        requests, tokens = len(rows), len(positions)
        only_decodes = most_queries <= MAX_DECODE_QUERIES and tokens == requests * most_queries
        # vLLM puts the requests that decode first.
        counts = np.diff(starts)
        queries = most_queries if only_decodes else int(counts[0])
        decoding = requests if only_decodes else int(np.cumprod(counts == queries).sum())
        decoding *= 0 < queries <= MAX_DECODE_QUERIES

        stays = only_decodes and bool(self._buffers)
        used = (rows[..., [Column.STOP, Column.FLOOR]] != 0).any(axis=0).sum(axis=0)
        # Few different counts, since Triton compiles for each.
        n, floors = (MAX_SPANS, MAX_FLOORS) if stays else (-(-int(used[0]) // 4) * 4, int(used[1]))
        has_heads = self._has_heads and (stays or bool(rows[..., Column.ROLE].any()))
        has_gains, has_distance = (
            stays or bool(rows[..., x].any()) for x in (Column.PART, Column.DISTANCE)
        )
        table = torch.from_numpy(np.ascontiguousarray(rows[:, :n]))
        table = table.pin_memory().to(kv_len.device, non_blocking=True) if kv_len.is_cuda else table
        if only_decodes:
            by_token = table.repeat_interleave(queries, dim=0) if queries > 1 else table
        else:
            token = torch.arange(tokens, dtype=query_start.dtype, device=kv_len.device)
            by_token = table[torch.searchsorted(query_start[1:requests], token, right=True)]
        length = (positions[:, None] + 1).float()
        own = formula.op_arguments(by_token, length, floors, has_heads, has_gains)
        if has_gains:
            own |= {name: own[name].transpose(0, 1) for name in ("bias", "gain")}
        own["spans"] = table[..., : Column.STOP + 1].int()
        if has_distance:
            own["is_near"] = table[..., Column.DISTANCE] > 0
        if stays:
            own = {name: self._buffers[name][: len(x)].copy_(x) for name, x in own.items()}
        by_request = {"kv_len": kv_len, "block_table": block_table}
        by_request |= {name: own.pop(name) for name in ("spans", "is_near") if name in own}

        def call(some: slice, their: slice, slabs: int, **others: Tensor) -> OpCall:
            others |= {name: x[their].unflatten(0, (slabs, -1)) for name, x in own.items()}
            return OpCall(their, slabs, others | {name: x[some] for name, x in by_request.items()})

        calls, border = [], decoding * queries
        if decoding:
            calls.append(call(slice(decoding), slice(border), decoding))
        if decoding < requests and border < tokens:
            packed = query_start[decoding : requests + 1] - border
            calls.append(
                call(slice(decoding, requests), slice(border, tokens), 1, query_start=packed)
            )
        return calls
