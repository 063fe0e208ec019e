"""The spans of a batch, and the attention metadata that they give for each forward pass.

A *position* counts real tokens only, while a *slot* is a column of the padded batch, and so an
index into the KV cache.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lapa2_ext.attention import formula
from lapa2_ext.attention.head_bias import HeadBias
from lapa2_ext.attention.layers import Layers
from lapa2_ext.attention.metadata import (
    AttentionMetadata,
    ClosedLoop,
    GainMetadata,
    Pages,
    with_tensors,
)
from lapa2_ext.attention.share_recorder import UNSEEN
from lapa2_ext.control.heads import Heads
from lapa2_ext.control.schedules import Lowered, Schedule, is_built_in
from lapa2_ext.control.spans import TokenSpan

# A cell has a span's two slots, its schedule, whether that is a closed loop, its guidance, its row.
_EMPTY = (0, 0, -1, False, 0, *[0] * len(formula.Column))


@dataclass(frozen=True)
class SpanTable:
    """In each row the spans with a closed loop come first, and empty spans fill it up."""

    slots: Tensor  # int32 [rows, n, 2]
    rows: Tensor  # float32 [rows, n, columns], as the formula takes them
    schedule: Tensor  # int32 [rows, n]: an index into `schedules`, or -1
    hidden: Tensor  # bool [rows, n]: the span-masked query cannot see it
    is_shifted: Tensor  # bool [rows, n]: it has a position shift
    guidance: Tensor  # float32 [rows]
    has_feedback: Tensor  # bool [rows, the most closed loops in a row]
    lengths: Tensor  # int64 [rows, slots]: the real tokens up to and including each slot
    schedules: tuple[Schedule, ...]
    layers: Layers
    # Whether, in each row, the spans with a closed loop are disjoint and their biases of one sign.
    separable: bool
    is_guided: bool
    heads: Heads | None
    first_gain: int | None  # the first slot whose query has a gain
    has_shift: bool

    @classmethod
    def of(
        cls,
        rows: Sequence[Sequence[TokenSpan]],
        attention_mask: Tensor,
        layers: Layers,
        prompt_lengths: Sequence[int] | None = None,
    ) -> "SpanTable":
        """`attention_mask` is bool [rows, slots]: False on padding, wherever that lies. All later
        slots hold tokens. Each row's prompt is all that it covers, or else `prompt_lengths`."""
        rows = [*map(feedback_first, rows)]
        loops = [[*filter(_has_feedback, row)] for row in rows]
        n, spans = max(map(len, rows)), [*itertools.chain(*rows)]
        schedules = {_key(span.schedule): span.schedule for span in spans}
        index = {key: number for number, key in enumerate(schedules)}
        cells: list[tuple[float, ...]] = []
        gained = []
        prompt_lengths = prompt_lengths or attention_mask.sum(dim=1).tolist()
        for row, flags, prompt in zip(rows, attention_mask.tolist(), prompt_lengths, strict=True):
            slots = [slot for slot, is_real in enumerate(flags) if is_real]
            slots += range(len(flags), len(flags) + prompt)
            for span in row:
                place = slots[span.positions[0]], slots[span.positions[-1]] + 1
                kind = index[_key(span.schedule)], _has_feedback(span), span.guidance
                cells.append((*place, *kind, *formula.row_of(span, prompt)))
            cells += [_EMPTY] * (n - len(row))
            gained += [slots[span.first_steered(prompt) - 1] + 1 for span in row if span.gain]
        table = torch.tensor(cells, dtype=torch.float32, device=attention_mask.device)
        table = table.view(len(rows), n, len(_EMPTY))
        heads = next((span.calibration[0] for span in spans if span.calibration), None)
        guidance = [max((span.guidance for span in row), default=0) for row in rows]
        return cls(
            slots=table[..., :2].int(),
            rows=table[..., 5:],
            schedule=table[..., 2].int(),
            hidden=table[..., 4].bool(),
            is_shifted=table[..., 5 + formula.Column.SHIFT] > 0,
            guidance=table.new_tensor(guidance),
            has_feedback=table[:, : max(map(len, loops)), 3].bool(),
            lengths=attention_mask.cumsum(dim=1),
            schedules=tuple(schedules.values()),
            layers=layers,
            separable=all(map(_are_separable, loops)),
            is_guided=any(guidance),
            heads=heads and with_tensors(heads, lambda x: x.to(attention_mask.device)),
            first_gain=min(gained, default=None),
            has_shift=any(span.gain.shift for span in spans if span.gain),
        )

    def repeat(self, copies: int) -> "SpanTable":
        """Each row several times over, as for beams or samples."""
        return with_tensors(self, lambda x: x.repeat_interleave(copies, dim=0))

    def metadata(
        self,
        kv_len: Tensor,
        queries: int = 1,
        decoding: bool = True,
        in_prompt: bool = False,
        pages: Pages | None = None,
        end: int | None = None,
    ) -> "AttentionMetadata":
        """For a pass whose queries are the last of each row's `kv_len` slots, int32 [rows].

        `decoding` says that each query sees what the last one sees, cut causally. `in_prompt` says
        that no query lies past its prompt, which spares the schedules that skip the prefill.
        `end` is the host's copy of `kv_len`, which spares a prefill's early queries the gain.
        """
        length = self.lengths_of(kv_len, queries).float()[..., None]  # never half precision
        acting = {
            i: x.lowered() for i, x in enumerate(self.schedules) if x.prefill or not in_prompt
        }
        gained = 0 if self.first_gain is None else queries  # of the last queries
        if self.first_gain is not None and not decoding and end is not None:
            gained = max(min(queries, end - self.first_gain), 0)
        op_closes_loops = decoding and self.separable
        op_closes_loops &= all(x.terms.floor > 0 or x.feedback is None for x in acting.values())
        floors = self.has_feedback.shape[1] if op_closes_loops else 0
        own = formula.op_arguments(
            self.rows[:, None], length, floors, self.heads is not None, gained > 0
        )
        further, loops = self._beyond_the_formula(acting, length)
        bias = (own["bias"] if further is None else own["bias"] + further)[:, None]
        gains = heads = None
        if self.heads is not None:
            heads = HeadBias(self.heads.weights, own["gate_inputs"], own["gate_gains"])
        if gained:
            assert self.layers.rotations is not None or not self.has_shift
            gain, shift = (own[name][:, None, -gained:] for name in ("gain", "shift"))
            gains = GainMetadata(gain, shift if self.has_shift else None, self.is_shifted)
        has_bias = any(
            x.bias is not None or x.terms.constant != 0 or x.terms.alpha != 0 or heads is not None
            for x in acting.values()
        )
        return AttentionMetadata(
            spans=self.slots,
            kv_len=kv_len,
            bias=bias,
            has_feedback=self.has_feedback,
            loops=loops,
            layers=self.layers,
            separable=self.separable,
            has_bias=has_bias,
            decoding=decoding,
            floors=own.get("floors"),
            heads=heads,
            pages=pages,
            gains=gains,
        )

    def _beyond_the_formula(
        self, schedules: dict[int, Lowered], length: Tensor
    ) -> tuple[Tensor | None, tuple[ClosedLoop, ...]]:
        """The bias of the user's own schedules, and the closed loops as they run outside the op."""
        size, boost = formula.size_and_boost(self.rows[:, None], length)

        def as_rows(x: Tensor) -> Tensor:
            has_feedback = x.expand_as(boost)[..., : self.has_feedback.shape[1]]
            return has_feedback.mT.reshape(-1, 1, length.shape[1])

        bias: Tensor | None = None
        loops = []
        for index, schedule in schedules.items():
            own = boost * (self.schedule[:, None] == index)
            if schedule.bias is not None:
                found = (own * schedule.bias(length, size)).float()
                bias = found.where(own != 0, 0 if bias is None else bias)
            if schedule.feedback is not None:
                parts = map(as_rows, (length, size, own, own != 0))
                loops.append(ClosedLoop(self.schedules[index], *parts))
        return bias, tuple(loops)

    def span_masked(
        self, kv_len: Tensor, queries: int = 1, decoding: bool = True, pages: Pages | None = None
    ) -> AttentionMetadata:
        """For such a pass's span-masked queries: in every layer, no bias and no hidden span."""
        return AttentionMetadata(
            spans=self.slots,
            kv_len=kv_len,
            bias=(self.hidden * UNSEEN).float()[:, None, None].expand(-1, 1, queries, -1),
            has_feedback=self.has_feedback[:, :0],
            loops=(),
            layers=self.layers._replace(named=None),
            separable=True,
            has_bias=True,
            decoding=decoding,
            pages=pages,
        )

    def lengths_of(self, kv_len: Tensor, queries: int) -> Tensor:
        """int64 [rows, queries]: the real tokens up to and including each query."""
        slot = kv_len[:, None] + torch.arange(-queries, 0, device=kv_len.device)
        last = self.lengths.shape[1] - 1
        return self.lengths.gather(1, slot.clamp(0, last)) + (slot - last).clamp(min=0)


def feedback_first(spans: Sequence[TokenSpan]) -> list[TokenSpan]:
    return sorted(spans, key=lambda span: not _has_feedback(span))


def _has_feedback(span: TokenSpan) -> bool:
    return span.schedule.lowered().feedback is not None


def _key(schedule: Schedule) -> object:
    return schedule if is_built_in(schedule) else id(schedule)


def _are_separable(spans: Sequence[TokenSpan]) -> bool:
    """A floor's bias is never negative, so it has the sign of its boost."""
    return all(
        a.positions.stop <= b.positions.start
        and a.boost * b.boost > 0
        and is_built_in(a.schedule)
        and is_built_in(b.schedule)
        for a, b in itertools.pairwise(sorted(spans, key=lambda span: span.positions.start))
    )
