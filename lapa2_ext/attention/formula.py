"""The one formula from spans to the op's arguments, for transformers and for vLLM.

A span becomes a row of numbers, so a batch in which every request has its own schedules takes a
fixed few tensor operations, and no loop.
"""

from enum import IntEnum

import torch
from torch import Tensor

from lapa2_ext.control import rule_gain
from lapa2_ext.control.heads import Role
from lapa2_ext.control.schedules import open_bias
from lapa2_ext.control.spans import TokenSpan


class Column(IntEnum):
    """Of a span's row. A row of zeros is no span."""

    START = 0
    STOP = 1
    AFTER = 2  # the length up to which a query is unbiased
    BOOST = 3
    PROMPT = 4  # with calibrated heads or a gain, the prompt's length; else 0
    ROLE = 5  # with calibrated heads, 1 + the span's role; else 0
    HAS_GAIN = 6
    SHIFT = 7
    CONSTANT = 8  # this and the rest are the schedule's `Terms`
    ALPHA = 9
    DILUTION = 10
    FLOOR = 11
    FLOOR_ALPHA = 12


def row_of(span: TokenSpan, prompt: int) -> tuple[float, ...]:
    """`prompt` is the length of the span's prompt."""
    positions, schedule, boost, _, calibration, gain = span
    return (
        *(positions.start, positions.stop, span.first_steered(prompt), boost),
        prompt if calibration or gain else 0,
        1 + calibration[1] if calibration else 0,
        *((1, gain.shift) if gain else (0, 0)),
        *schedule.lowered().terms,
    )


def size_and_boost(rows: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Each span's tokens, and its boost at each query: 0 where that query is unbiased."""
    start, stop, after, boost = rows[..., :4].unbind(dim=-1)
    return (stop - start).clamp(min=1), boost * (length > after)


def op_arguments(
    rows: Tensor, length: Tensor, floors: int, has_heads: bool, has_gains: bool
) -> dict[str, Tensor]:
    """For each query, with the spans on the last axis.

    Args:
        rows: float32 [..., spans, columns], those of the query's request.
        length: float32 [..., 1], the tokens up to and including the query.
        floors: how many of the first spans may have a floor that the op is to run.
        has_gains: whether any span is under `RuleGain`.
    """
    size, boost = size_and_boost(rows, length)
    prompt, role, has_gain, shift, *terms = rows[..., 4:].unbind(dim=-1)
    constant, alpha, dilution, floor, floor_alpha = terms
    bias = (open_bias(length, size, alpha, constant, dilution) * boost).where(boost != 0, 0)
    arguments = {"bias": bias}
    if has_gains:
        arguments["gain"] = rule_gain.gains(
            boost * has_gain, length / size, shift, length <= prompt
        )
        arguments["shift"] = rule_gain.shifts(boost, shift)
    if floors:
        parts = floor.expand_as(boost), open_bias(length, size, floor_alpha), boost * (floor > 0)
        arguments["floors"] = torch.stack([x[..., :floors] for x in parts], dim=-1)
    if has_heads:
        chooses = length >= prompt.amax(dim=-1, keepdim=True)
        roles = torch.arange(1, 1 + len(Role), device=rows.device)[:, None]
        arguments["gate_inputs"] = torch.cat([~chooses, chooses], dim=-1).float()
        arguments["gate_gains"] = boost[..., None, :] * (role[..., None, :] == roles)
    return arguments
