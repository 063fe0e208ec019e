"""A request's spans as the formula's rows, within what a captured step has room for."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from lapa2_ext.attention.formula import Column, row_of
from lapa2_ext.control.spans import TokenSpan
from lapa2_ext.ops.inputs import KERNEL_SPANS

MAX_SPANS = KERNEL_SPANS
MAX_FLOORS = 2  # each costs a captured step a pass, whether a request uses it or not
_LARGEST = 1e9  # of any number, so that no product of them overflows

Rows = np.ndarray[Any, np.dtype[np.float32]]  # [spans, columns], with the floors first


def rows_of(spans: Sequence[TokenSpan], prompt: int) -> Rows:
    rows = [row_of(span, prompt) for span in spans]
    if len(rows) > MAX_SPANS:
        raise ValueError(
            f"a request has {len(rows)} spans or system messages; in vLLM the limit is {MAX_SPANS}"
        )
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


def changes_of(rows: Rows) -> list[float]:
    """In order, the values of `end` at which `acting_before` may differ from that of `end - 1`."""
    edges = rows[:, Column.AFTER] + 1, rows[:, Column.PROMPT]
    return sorted(np.concatenate(edges).tolist())


def acting_before(rows: Rows, end: int) -> bytes:
    """All that the spans do to the keys and values of the first `end` tokens."""
    acting = rows[rows[:, Column.AFTER] < end]
    acting[acting[:, Column.PROMPT] > end, Column.PROMPT] = 0
    return acting.tobytes()
