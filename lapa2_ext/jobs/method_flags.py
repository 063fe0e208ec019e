"""From the flags of `lapa2 generate` to a method."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lapa2_ext.control import values

if TYPE_CHECKING:
    from lapa2_ext.control.methods import Method
    from lapa2_ext.control.soft import SoftPrefix


class MethodName(StrEnum):
    prompt = "prompt"
    preadd = "preadd"
    air = "air"
    palette = "palette"
    prefix_tuning = "prefix-tuning"
    contrastive = "contrastive"


_TEXT, _SOFT = {"prefix", "system"}, {"prefixes", "target"}
_FLAGS_OF = {
    "prompt": _TEXT,
    "preadd": _TEXT | _SOFT | {"strength"},
    "air": _TEXT | _SOFT | {"strength", "against"},
    "palette": _TEXT | _SOFT | {"weight", "against"},
    "prefix-tuning": _SOFT,
    "contrastive": _SOFT,
}


@dataclasses.dataclass(frozen=True)
class MethodFlags:
    """Each field is the flag of its name, and None if that was not given."""

    method: str | None = None
    prefix: Sequence[str] | None = None
    system: Sequence[str] | None = None
    against: Sequence[str] | None = None
    strength: float | None = None
    weight: Sequence[float] | None = None
    prefixes: Path | None = None
    target: str | None = None

    def __post_init__(self) -> None:
        if self.target is not None and self.prefixes is None:
            raise ValueError("--target names a label of --prefixes, which is missing")
        given = [field.name for field in dataclasses.fields(self)[1:]]
        given = [flag for flag in given if getattr(self, flag) is not None]
        if len(sources := [flag for flag in given if flag in (*_TEXT, "prefixes")]) > 1:
            raise ValueError(f"give --{sources[0]} or --{sources[1]}, not both")
        for flag in given:
            if flag not in _FLAGS_OF[self.name]:
                users = ", ".join(name for name, flags in _FLAGS_OF.items() if flag in flags)
                raise ValueError(f"--method {self.name} does not use --{flag}; it is for {users}")
        for flag in (*_TEXT, "against"):
            for text in getattr(self, flag) or ():
                values.text(flag, text)
        if len(self._wanted) > 1 and self.name != "palette":
            raise ValueError(
                f"--method {self.name} takes one --{sources[0]}; only palette takes more"
            )

    @classmethod
    def of(cls, method: "Method", is_chat: bool) -> "MethodFlags":
        """For a method whose prefixes are texts."""

        def listed(*names: str) -> Any:
            value = next(filter(None, map(vars(method).get, names)), None)
            return [value] if isinstance(value, str) else value

        texts, strength = listed("prefix", "prefixes"), vars(method).get("strength")
        prefix, system = (None, texts) if is_chat else (texts, None)
        return cls(
            type(method).__name__.lower(),
            prefix,
            system,
            listed("against"),
            strength,
            listed("weights"),
        )

    @property
    def name(self) -> str:
        if self.method is None and self.prefixes is not None:
            return "contrastive" if self._soft[0].contrastive else "prefix-tuning"
        return str(self.method or "prompt")

    def with_own(self, prefix: str | None, system: str | None) -> "MethodFlags":
        """A record's own prefix or system message takes the place of the flag."""
        if prefix is None and system is None:
            return self
        if len(self._wanted) > 1:
            raise ValueError("a row's own prefix cannot take the place of several")
        own = {"prefix": prefix, "system": system}
        changes: dict[str, Any] = {flag: [text] for flag, text in own.items() if text is not None}
        return dataclasses.replace(self, **changes)

    def without_system(self) -> "MethodFlags":
        return dataclasses.replace(self, system=None)

    @functools.cached_property
    def built(self) -> "Method":
        from lapa2_ext.control import methods

        wanted: Sequence[Any] = self._wanted
        rivals: Sequence[Any] = self.against or []
        if self.prefixes is not None:
            wanted, rivals = self._soft[:1], self._soft[1:]
        strength = {} if self.strength is None else {"strength": self.strength}
        if self.name == "prompt":
            return methods.Prompt(*wanted)
        if self.name in ("prefix-tuning", "contrastive") and not wanted:
            raise ValueError(f"--method {self.name} needs --prefixes, from `lapa2 train prefix`")
        if not wanted:
            raise ValueError(f"--method {self.name} needs --prefix, --system or --prefixes")
        match self.name:
            case "preadd":
                return methods.PreAdd(wanted[0], **strength)
            case "air" if not rivals:
                raise ValueError("--method air needs a rival: --against, or a second label")
            case "air":
                return methods.Air(wanted[0], rivals, **strength)
            case "palette":
                return methods.Palette(wanted, rivals, self.weight)
            case "contrastive":
                return methods.Contrastive(wanted[0])
            case _:
                return methods.PrefixTuning(wanted[0])

    def fields(self) -> dict[str, Any]:
        """For the output. What the method does not use is left out."""
        uses = _FLAGS_OF[self.name]
        texts = {"prefix": self.prefix, "system": self.system}
        fields: dict[str, Any] = {"method": self.name}
        fields |= {
            flag: text[0] if text and len(text) == 1 else text for flag, text in texts.items()
        }
        rivals = self.against or []
        if self.prefixes is not None:
            target, *rivals = [prefix.label for prefix in self._soft]
            fields |= {"prefixes": str(self.prefixes), "target": target}
        if "against" in uses:
            fields["against"] = rivals
        if "strength" in uses:
            fields["strength"] = vars(self.built)["strength"]
        if "weight" in uses:
            fields["weights"] = self.weight or [1.0] * (len(self.built.branches()) - 1)
        return fields

    @property
    def _wanted(self) -> Sequence[str]:
        return self.prefix or self.system or []

    @functools.cached_property
    def _soft(self) -> list["SoftPrefix"]:
        """The target, then its rivals: those that --against names, or else all others."""
        from lapa2_ext.hf.prefix_files import load_prefixes

        assert self.prefixes is not None
        found = load_prefixes(self.prefixes)
        target, (first, *others) = self.target, found.values()
        if not first.after_start and target not in (None, first.label):
            warnings.warn("--target has no effect: a PEFT adapter holds one prefix", stacklevel=1)
            target = None
        if target is None and others:
            raise ValueError(f"--target must choose among the labels {', '.join(found)}")
        target = first.label if target is None else target
        labels = [target, *(self.against or (label for label in found if label != target))]
        for label in labels:
            if label not in found:
                raise ValueError(f"{self.prefixes} has no label {label!r}, only {', '.join(found)}")
        return [found[label] for label in labels]
