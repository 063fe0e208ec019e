"""Finding the columns that a command uses among those of a file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

# What a row of prompts may set for itself.
ROW_SETTINGS = (
    "prefix",
    "system",
    "messages",
    "spans",
    "boost",
    "alpha",
    "schedule",
    "never",
    "require",
)


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


class MissingColumnError(ValueError):
    def __init__(self, wanted: str, our_name: str, names: Sequence[str]) -> None:
        others = ", ".join(map(repr, names[:20])) or "nothing"
        super().__init__(
            f"there is no {wanted!r}, only {others}; --{our_name}-column chooses another"
        )
        self.present = set(map(plain, names))


@dataclass(frozen=True)
class Columns:
    required: Mapping[str, str]  # from our name to the file's
    optional: Sequence[str] = ()
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of required names
    stand_in: str | None = None  # an optional column, with which none is required

    def missing(self, names: Sequence[str]) -> str | None:
        if self.stand_in and self._found(self.stand_in, names):
            return None
        return next((x for x in self.required.values() if not self._found(x, names)), None)

    def _found(self, wanted: str, names: Sequence[str]) -> str | None:
        """The wanted name or its first alias, if a column goes by it."""
        present = set(map(plain, names))
        return next(
            (x for x in (wanted, *self.aliases.get(wanted, ())) if plain(x) in present), None
        )

    def renamed(self, names: Sequence[str]) -> list[str]:
        """With our names for the columns that we use. A displaced one becomes `input_<name>`."""
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"two columns are named {twice!r}")
        ours: dict[str, str] = {}
        for our_name, wanted in (*self.required.items(), *((x, x) for x in self.optional)):
            wanted = self._found(wanted, names) or wanted
            alike = [name for name in names if plain(name) == plain(wanted) and name not in ours]
            if wanted not in alike and len(alike) > 1:
                raise ValueError(f"both {alike[0]!r} and {alike[1]!r} could be the {our_name}")
            if alike:
                ours[wanted if wanted in alike else alike[0]] = our_name
            elif our_name in self.required and (not self.stand_in or self.missing(names)):
                raise MissingColumnError(wanted, our_name, names)
        for name in [name for name in names if name in ours.values() and name not in ours]:
            free = name
            while free in names or free in ours.values():
                free = f"input_{free}"
            ours[name] = free
        return [ours.get(name, name) for name in names]
