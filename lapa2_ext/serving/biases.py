"""A request's spans as rows of numbers, and how a whole batch of them becomes the op's arguments
with no loop over requests."""

import itertools
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lapa2_ext.control import rule_gain
from lapa2_ext.control.heads import Role
from lapa2_ext.control.schedules import Terms, length_aware
from lapa2_ext.control.spans import TokenSpan

MAX_SPANS = 8  # the kernels' limit
MAX_FLOORS = 2  # each costs a captured step a pass, whether a request uses it or not
_LARGEST = 1e9  # of any number, so that no product of them overflows


class Column(IntEnum):
    START = 0
    STOP = 1
    AFTER = 2  # the length up to which a query is unbiased
    BOOST = 3
    PROMPT = 4  # with calibrated heads or a `Part`, the prompt's length; else 0
    ROLE = 5  # with calibrated heads, 1 + the span's role; else 0
    PART = 6  # 1 + the role of the span's `Part`, or 0 if it has none
    HEADER = 7  # this and the next are that part's
    DISTANCE = 8
    CONSTANT = 9  # this and the rest are the schedule's `Terms`
    ALPHA = 10
    DILUTION = 11
    FLOOR = 12
    FLOOR_ALPHA = 13


Rows = np.ndarray[Any, np.dtype[np.float32]]  # [spans, columns], with the floors first


def rows_of(spans: Sequence[TokenSpan], prompt: int, prefill: bool | None) -> Rows:
    rows = []
    for span in spans:
        positions, schedule, boost, _, calibration, part = span
        after = span.first_steered(prompt)
        if prefill not in (None, schedule.prefill):
            after = positions.stop if prefill else prompt
        heads = prompt * bool(calibration or part), 1 + calibration[1] if calibration else 0
        own = (1 + part.role, part.header, part.distance) if part else (0, 0, 0)
        terms: Terms = schedule._terms()
        rows.append((positions.start, positions.stop, after, boost, *heads, *own, *terms))
    if len(rows) > MAX_SPANS:
        raise ValueError(f"a request has {len(rows)} spans; in vLLM the limit is {MAX_SPANS}")
    exact = np.array(rows, dtype=np.float64).reshape(-1, len(Column))
    if not (abs(exact) <= _LARGEST).all():
        raise ValueError(f"a boost, a bias or an alpha must lie within ±{_LARGEST:g}")
    return _floors_first(exact.astype(np.float32))


def _floors_first(rows: Rows) -> Rows:
    """After the rounding to float32, which may turn a tiny floor into none."""
    has_floor = rows[:, Column.FLOOR] != 0
    floors = sorted(map(tuple, rows[has_floor, : Column.STOP + 1]))
    if len(floors) > MAX_FLOORS:
        raise ValueError(f"{len(floors)} spans have a HeadFloor; in vLLM the limit is {MAX_FLOORS}")
    if any(a[1] > b[0] for a, b in itertools.pairwise(floors)):
        raise ValueError("in vLLM, spans with a HeadFloor must not overlap")
    return np.concatenate([rows[has_floor], rows[~has_floor]])


def acting_before(rows: Rows, end: int) -> bytes:
    """All that the spans do to the keys and values of the first `end` tokens."""
    acting = rows[rows[:, Column.AFTER] < end]
    before_reply = acting[:, Column.PROMPT] - acting[:, Column.HEADER] > end
    acting[before_reply, Column.PROMPT] = acting[before_reply, Column.HEADER] = 0
    return acting.tobytes()


def op_arguments(
    rows: Tensor, length: Tensor, floors: int, has_heads: bool, has_gains: bool
) -> dict[str, Tensor]:
    """For each token. `rows` are its request's, [tokens, n, columns], with zeros where that has no
    span, and `length` counts the tokens up to and including it.

    With gains, the bias and the gain have a second axis for the bands of layers.
    """
    start, stop, after, boost, prompt, role, part, header, distance, *terms = rows.unbind(dim=2)
    constant, alpha, dilution, floor, floor_alpha = terms
    length, size = length[:, None].float(), (stop - start).clamp(min=1)
    boost = boost * (length > after)
    diluted = torch.minimum(length, size * dilution).clamp(min=1)
    arguments = {"bias": (constant + length_aware(alpha, diluted, size)) * boost}
    if has_gains:
        bias, gain = rule_gain.biases_and_gains(
            part - 1, boost, size, distance, length, length - prompt, header
        )
        arguments["bias"] = (bias + arguments["bias"]).transpose(0, 1)
        arguments["gain"] = gain.transpose(0, 1)
        arguments["distance"] = rule_gain.nearer_by(boost, distance)
    if floors:
        parts = (floor, length_aware(floor_alpha, length, size), boost * (floor > 0))
        arguments["floors"] = torch.stack([x[:, :floors] for x in parts], dim=2)
    if has_heads:
        chooses = length >= prompt.amax(dim=1, keepdim=True)
        roles = torch.arange(1, 1 + len(Role), device=rows.device)[:, None]
        arguments["gate_inputs"] = torch.cat([~chooses, chooses], dim=1).float()
        arguments["gate_gains"] = boost[:, None] * (role[:, None] == roles)
    return arguments
