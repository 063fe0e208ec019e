"""The spans of a batch, and the attention metadata that they give for each forward pass.

A *position* counts real tokens only, while a *slot* is a column of the padded batch, and so an
index into the KV cache.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lapa2_ext.attention.emphasis import Emphasis
from lapa2_ext.attention.head_bias import HeadBias
from lapa2_ext.attention.metadata import AttentionMetadata, ClosedLoop, Layers, Pages, with_tensors
from lapa2_ext.control import rule_gain
from lapa2_ext.control.heads import Heads, Role
from lapa2_ext.control.schedules import BUILT_IN, FLOORS, Schedule
from lapa2_ext.control.spans import TokenSpan

_UNSEEN = -1e4  # finite, for a query that has nothing else to see


@dataclass(frozen=True)
class SpanTable:
    """In each row the spans with a closed loop come first, and empty spans fill it up."""

    slots: Tensor  # int32 [rows, n, 2]
    size: Tensor  # float32 [rows, n], in tokens
    boost: Tensor  # float32 [rows, n]
    after: Tensor  # float32 [rows, n]: the length up to which a query is unbiased
    schedule: Tensor  # int32 [rows, n]: an index into `schedules`, or -1
    roles: Tensor  # bool [rows, roles, n]: True under its role, for a span with calibrated heads
    hidden: Tensor  # bool [rows, n]: the shadow cannot see it
    parts: Tensor  # float32 [rows, n, 3]: a `Part`'s role, header and distance; or -1, 0 and 0
    guidance: Tensor  # float32 [rows]
    prompt: Tensor  # float32 [rows]: the prompt's length
    looped: Tensor  # bool [rows, the most closed loops in a row]
    lengths: Tensor  # int64 [rows, slots]: the real tokens up to and including each slot
    schedules: tuple[Schedule, ...]
    layers: Layers
    # Whether, in each row, the spans with a closed loop are disjoint and their biases of one sign.
    separable: bool
    is_guided: bool
    heads: Heads | None
    first_gain: int | None  # the first slot whose query has a gain
    has_distance: bool

    @classmethod
    def of(
        cls,
        rows: Sequence[Sequence[TokenSpan]],
        real: Tensor,
        layers: Layers,
        prompt_lengths: Sequence[int] | None = None,
    ) -> "SpanTable":
        """`real` is bool [rows, slots]: False on padding, wherever that lies. All later slots are
        real. Each row's prompt is all of its real tokens, unless `prompt_lengths` says less."""
        rows = [sorted(row, key=lambda span: not span.schedule._has_feedback) for row in rows]
        loops = [[span for span in row if span.schedule._has_feedback] for row in rows]
        n, cells, heads = max(map(len, rows)), [], None
        parts: list[tuple[int, int, int]] = []
        gained = []
        prompt_lengths = prompt_lengths or real.sum(dim=1).tolist()
        schedules: dict[object, tuple[int, Schedule]] = {}
        for row, flags, prompt in zip(rows, real.tolist(), prompt_lengths, strict=True):
            slots = [slot for slot, is_real in enumerate(flags) if is_real]
            for span in row:
                positions, schedule, boost, strength, calibration, part = span
                key = schedule if type(schedule) in BUILT_IN else id(schedule)
                index = schedules.setdefault(key, (len(schedules), schedule))[0]
                heads, role = calibration or (heads, -1)
                place = slots[positions[0]], slots[positions[-1]] + 1, len(positions)
                after = span.first_steered(prompt)
                if part is not None:
                    gained.append(slots[after - 1] + 1)
                parts.append(
                    (-1, 0, 0) if part is None else (part.role, part.header, part.distance)
                )
                cells.append((*place, boost, after, index, schedule._has_feedback, role, strength))
            cells += [(0, 0, 1, 0, 0, -1, False, -1, 0)] * (n - len(row))
            parts += [(-1, 0, 0)] * (n - len(row))
        table = torch.tensor(cells, dtype=torch.float32, device=real.device).view(len(rows), n, 9)
        guidance = [max((span.guidance for span in row), default=0) for row in rows]
        return cls(
            slots=table[..., :2].int(),
            size=table[..., 2],
            boost=table[..., 3],
            after=table[..., 4],
            schedule=table[..., 5].int(),
            roles=table[:, None, :, 7] == table.new_tensor([*Role])[:, None],
            hidden=table[..., 8].bool(),
            parts=table.new_tensor(parts).view(len(rows), n, 3),
            guidance=table.new_tensor(guidance),
            prompt=table.new_tensor(prompt_lengths),
            looped=table[:, : max(map(len, loops)), 6].bool(),
            lengths=real.cumsum(dim=1),
            schedules=tuple(schedule for _, schedule in schedules.values()),
            layers=layers,
            separable=all(map(_are_separable, loops)),
            is_guided=any(guidance),
            heads=heads and with_tensors(heads, lambda x: x.to(real.device)),
            first_gain=min(gained, default=None),
            has_distance=any(distance for *_, distance in parts),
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
        size = self.size[:, None]
        boost = self.boost[:, None] * (length > self.after[:, None])  # [rows, queries, n]

        def as_rows(x: Tensor) -> Tensor:
            return x.expand_as(boost)[..., : self.looped.shape[1]].mT.reshape(-1, 1, queries)

        bias, has_bias, loops = torch.zeros_like(boost), False, []
        for index, schedule in enumerate(self.schedules):
            if in_prompt and not schedule.prefill:
                continue
            own = boost * (self.schedule[:, None] == index)
            if schedule._has_bias:
                bias = (schedule.bias(length, size).float() * own).where(own != 0, bias)
                has_bias = True
            if schedule._has_feedback:
                loops.append(ClosedLoop(schedule, *map(as_rows, (length, size, own, own != 0))))
        heads = None
        if self.heads is not None:
            chooses = length >= self.prompt[:, None, None]
            phase = torch.cat([~chooses, chooses], dim=2).float()
            boosts = boost[:, :, None] * self.roles[:, None]
            heads = HeadBias(self.heads.weights, phase, boosts)
        emphasis = None
        if self.first_gain is not None:
            last = queries if decoding or end is None else min(queries, end - self.first_gain)
            emphasis = self._emphasis(length, boost, bias, last) if last > 0 else None
        return AttentionMetadata(
            spans=self.slots,
            kv_len=kv_len,
            bias=bias[:, None],
            looped=self.looped,
            loops=tuple(loops),
            layers=self.layers,
            separable=self.separable,
            has_bias=has_bias or emphasis is not None,
            decoding=decoding,
            heads=heads,
            pages=pages,
            emphasis=emphasis,
        )

    def _emphasis(self, length: Tensor, boost: Tensor, bias: Tensor, last: int) -> Emphasis:
        role, header, distance = self.parts[:, None].unbind(dim=3)
        past_prompt = length - self.prompt[:, None, None]
        own, gain = rule_gain.biases_and_gains(
            role, boost, self.size[:, None], distance, length, past_prompt, header
        )
        nearer = rule_gain.nearer_by(boost, distance)
        assert self.layers.rotations is not None or not self.has_distance
        return Emphasis(
            bias=(own + bias)[:, :, None],
            gain=gain[:, :, None, -last:],
            distance=nearer[:, None, -last:],
            is_near=distance[:, 0] > 0,
            rotations=(self.has_distance and self.layers.rotations) or {},
        )

    def shadow(
        self, kv_len: Tensor, queries: int = 1, decoding: bool = True, pages: Pages | None = None
    ) -> AttentionMetadata:
        """For the shadows of such a pass's queries: in every layer, no bias and no hidden span."""
        return AttentionMetadata(
            spans=self.slots,
            kv_len=kv_len,
            bias=(self.hidden * _UNSEEN).float()[:, None, None].expand(-1, 1, queries, -1),
            looped=self.looped[:, :0],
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


def _are_separable(spans: Sequence[TokenSpan]) -> bool:
    """A floor's bias is never negative, so it has the sign of its boost."""
    return all(
        a.positions.stop <= b.positions.start
        and a.boost * b.boost > 0
        and {type(a.schedule), type(b.schedule)} <= {*FLOORS}
        for a, b in itertools.pairwise(sorted(spans, key=lambda span: span.positions.start))
    )
