"""A request's spans as rows of numbers: how they travel from the server to the workers, and how a
whole batch of them becomes the op's arguments with no loop over requests."""

import itertools
import json
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lapa2_ext.control.heads import Role
from lapa2_ext.control.schedules import Terms, length_aware
from lapa2_ext.control.spans import TokenSpan

KEY = "lapa2_spans"  # in SamplingParams.extra_args
MAX_SPANS = 8  # the kernels' limit
MAX_FLOORS = 2  # each costs a captured step a pass, whether a request uses it or not
_LARGEST = 1e9  # of any number, so that no product of them overflows


class Column(IntEnum):
    START = 0
    STOP = 1
    AFTER = 2  # the length up to which a query is unbiased
    BOOST = 3
    PROMPT = 4  # with calibrated heads, the prompt's length; else 0
    ROLE = 5  # with calibrated heads, 1 + the span's role; else 0
    CONSTANT = 6  # this and the rest are the schedule's `Terms`
    ALPHA = 7
    DILUTION = 8
    FLOOR = 9
    FLOOR_ALPHA = 10


Rows = np.ndarray[Any, np.dtype[np.float32]]  # [spans, columns], with the floors first


def rows_of(spans: Sequence[TokenSpan], prompt: int, prefill: bool | None) -> Rows:
    rows = []
    for positions, schedule, boost, _, calibration in spans:
        after = positions.stop if (schedule.prefill if prefill is None else prefill) else prompt
        heads = (prompt, 1 + calibration[1]) if calibration else (0, 0)
        terms: Terms = schedule._terms()
        rows.append((positions.start, positions.stop, after, boost, *heads, *terms))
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


def encode(by_prompt: dict[str, Rows]) -> bytes:
    """The prompts of one completion request share their settings, so each has its own entry.

    The result is bytes because no JSON or form can make those. So a client cannot forge it on any
    route, and the engine need check nothing.
    """
    return json.dumps({digest: rows.tolist() for digest, rows in by_prompt.items()}).encode()


def refuse_forged(extra_args: object) -> None:
    if isinstance(extra_args, dict) and not isinstance(extra_args.get(KEY, b""), bytes):
        raise ValueError(f"{KEY} is internal, and a request cannot set it")


def decode(extra_args: dict[str, Any] | None) -> dict[str, Rows]:
    if not isinstance(encoded := (extra_args or {}).get(KEY), bytes):
        return {}
    return {
        digest: np.array(rows, dtype=np.float32).reshape(-1, len(Column))
        for digest, rows in json.loads(encoded).items()
    }


def digest_of(prompt: Sequence[int]) -> str:
    return str(hash(tuple(prompt)))  # that of integers is the same in every process


def acting_before(rows: Rows, end: int) -> bytes:
    """All that the spans do to the keys and values of the first `end` tokens."""
    acting = rows[rows[:, Column.AFTER] < end]
    acting[acting[:, Column.PROMPT] > end, Column.PROMPT] = 0  # no query there chooses a token
    return acting.tobytes()


def op_arguments(rows: Tensor, length: Tensor, floors: int, has_heads: bool) -> dict[str, Tensor]:
    """For each token. `rows` are its request's, [tokens, n, columns], with zeros where that has no
    span, and `length` counts the tokens up to and including it."""
    start, stop, after, boost, prompt, role, constant, alpha, dilution, floor, floor_alpha = (
        rows.unbind(dim=2)
    )
    length, size = length[:, None].float(), (stop - start).clamp(min=1)
    boost = boost * (length > after)
    diluted = torch.minimum(length, size * dilution).clamp(min=1)
    arguments = {"bias": (constant + length_aware(alpha, diluted, size)) * boost}
    if floors:
        parts = (floor, length_aware(floor_alpha, length, size), boost * (floor > 0))
        arguments["floors"] = torch.stack([x[:, :floors] for x in parts], dim=2)
    if has_heads:
        chooses = length >= prompt.amax(dim=1, keepdim=True)
        roles = torch.arange(1, 1 + len(Role), device=rows.device)[:, None]
        arguments["gate_inputs"] = torch.cat([~chooses, chooses], dim=1).float()
        arguments["gate_gains"] = boost[:, None] * (role[:, None] == roles)
    return arguments
