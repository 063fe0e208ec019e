"""What can be checked before torch loads."""

import numbers
from enum import StrEnum


class LongInput(StrEnum):
    truncate = "truncate"
    chunk = "chunk"
    select = "select"


DEFAULT_LONG_INPUT = LongInput.select


def checked_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"the {name} must be a whole number above 0, not {value!r}")
    return int(value)
