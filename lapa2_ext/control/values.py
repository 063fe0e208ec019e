"""Checks of the settings that users give once for all rows, or once for each."""

import contextlib
import math
import reprlib
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Generic, TypeVar

T = TypeVar("T")

DEFAULT_ALPHA = 0.5
MOST_BANNED, LONGEST_BANNED = 100, 200  # a row's texts in `never`, and the characters of each


@dataclass(frozen=True)
class PerRow(Generic[T]):
    name: str
    values: tuple[T, ...]
    shared: bool  # one value for every row

    def for_rows(self, rows: int) -> tuple[T, ...]:
        if self.shared:
            return self.values * rows
        if len(self.values) != rows:
            raise ValueError(f"{self.name} has {len(self.values)} values for {rows} rows")
        return self.values


def per_row(name: str, value: Any, parse: Callable[[str, Any], T]) -> PerRow[T]:
    value = plain(value)
    items = value if is_list(value) else [value]
    return PerRow(name, tuple(parse(name, plain(item)) for item in items), not is_list(value))


def number(name: str, value: Any) -> float:
    with contextlib.suppress(OverflowError):  # an integer that no float holds
        if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
            return float(value)
    raise ValueError(f"{name} must be a finite number, not {reprlib.repr(value)}")


def optional_number(name: str, value: Any) -> float | None:
    return None if value is None else number(name, value)


def not_negative(name: str, value: Any) -> float:
    if (found := number(name, value)) < 0:
        raise ValueError(f"{name} cannot be negative, as {value!r} is")
    return found


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return value


def text(name: str, value: Any) -> str | None:
    if value is None or (isinstance(value, str) and value.strip()):
        return value
    raise ValueError(f"{name} must be a text that is not empty, not {value!r}")


def never(name: str, value: Any) -> tuple[str, ...]:
    """One text stands for a list of it."""
    texts = () if value is None else value if is_list(value) or isinstance(value, Set) else [value]
    if len(texts) > MOST_BANNED:
        raise ValueError(f"{name} has {len(texts)} texts; the limit is {MOST_BANNED}")
    for item in texts:
        if not (isinstance(item, str) and item.strip()):
            raise ValueError(f"{name} must hold texts that are not empty, not {reprlib.repr(item)}")
        if len(item) > LONGEST_BANNED:
            raise ValueError(
                f"a text in {name} has {len(item)} characters; the limit is {LONGEST_BANNED}"
            )
    return tuple(sorted(texts) if isinstance(texts, Set) else texts)


def positions(name: str, value: Any) -> tuple[int, int]:
    match plain(value):
        case [Integral() as start, Integral() as stop] if 0 <= int(start) < int(stop):
            return int(start), int(stop)
    raise ValueError(f"{name} must be (start, stop) with 0 <= start < stop, not {value!r}")


def anchor_alpha(anchor: bool, own: float | None, alpha: float | None) -> float | None:
    """The alpha of a row's anchor: its own, else the row's, else the default. None if it is off."""
    if not anchor and own is None:
        return None
    return next(number("anchor_alpha", x) for x in (own, alpha, DEFAULT_ALPHA) if x is not None)


def plain(value: Any) -> Any:
    """Tensors and arrays as Python numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
