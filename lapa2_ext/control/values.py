"""Checks of the single values that users give."""

import contextlib
import math
import reprlib
from collections.abc import Collection, Mapping, Sequence, Set
from numbers import Integral, Real
from typing import Any

from lapa2_ext.checks.check import Check, checks_from
from lapa2_ext.checks.texts import nearest

DEFAULT_ALPHA = 0.5
DEFAULT_TRIES, MOST_TRIES, MOST_CHECKS = 6, 100, 100
MOST_BANNED, LONGEST_BANNED = 100, 200  # a row's texts in `never`, and the characters of each


def arguments(name: str, given: Any, known: Collection[str]) -> dict[str, Any]:
    """From a JSON object, in which null stands for a key that is left out."""
    if not isinstance(given, Mapping):
        raise ValueError(f"{name} must be an object, not {reprlib.repr(given)}")
    if unknown := [key for key in given if key not in known]:
        wrong = f"{reprlib.repr(unknown[0])}{nearest(unknown[0], known)}"
        raise ValueError(f"{name} has no setting {wrong}; it has {', '.join(known)}")
    return {key: value for key, value in given.items() if value is not None}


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


def optional_flag(name: str, value: Any) -> bool | None:
    return None if value is None else flag(name, value)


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


def tries(name: str, value: Any) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not 1 <= int(value) <= MOST_TRIES
    ):
        raise ValueError(f"{name} must be a whole number from 1 to {MOST_TRIES}, not {value!r:.40}")
    return int(value)


def checks(name: str, value: Any) -> tuple[Check, ...]:
    if is_list(value) and len(value) > MOST_CHECKS:
        raise ValueError(f"{name} has {len(value)} checks; the limit is {MOST_CHECKS}")
    return tuple(checks_from(value))


def positions(name: str, value: Any) -> tuple[int, int]:
    match plain(value):
        case [Integral() as start, Integral() as stop] if 0 <= int(start) < int(stop):
            return int(start), int(stop)
    raise ValueError(f"{name} must be (start, stop) with 0 <= start < stop, not {value!r}")


def plain(value: Any) -> Any:
    """Tensors and arrays as Python numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
