"""The texts to evaluate, from our output or from the authors'."""

import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lapa2_ext.checks import counting
from lapa2_ext.control.messages import SYSTEM_ROLES, words_of
from lapa2_ext.control.reasoning import reasoning_in
from lapa2_ext.records.columns import Columns, plain
from lapa2_ext.records.reader import Format, Records
from lapa2_ext.records.results import FORMAT_VERSION, from_table
from lapa2_ext.records.source import Record

# Ours, an input's that passed through, and the authors'.
_TARGET_FIELDS = ("target", "label", "sentiment", "topic")
_REFERENCE_FIELDS = ("reference", "summary", "highlights")


@dataclass(frozen=True)
class Text:
    text: str  # without any reasoning
    prompt: str | None
    prefixes: list[str]  # or system messages, or spans
    target: str | None
    is_reply: bool  # of a chat, so that it does not continue the prompt
    model: str | None
    place: str
    reference: str | None = None  # a summary to compare with
    length: Any = None  # the wanted one
    is_summary: bool = False
    demanded: Sequence[str] = ()  # by the checks

    @property
    def with_prompt(self) -> str:
        return ("" if self.is_reply else self.prompt or "") + self.text

    @functools.cached_property
    def echo(self) -> list[bool]:
        return counting.echoed(self.text, self.prefixes, self.demanded)

    def without_echo(self, start: int = 0, stop: int | None = None) -> str:
        """A range of characters. It is empty if it was mostly echo: what is left means nothing."""
        part = self.text[start:stop]
        kept = "".join(c for c, echo in zip(part, self.echo[start:stop], strict=True) if not echo)
        return kept.strip() if 2 * len(kept) >= len(part) else ""


def read_file(
    path: Path, column: str = "text", form: Format | None = None, encoding: str | None = None
) -> Records:
    optional = ("prompt", "prefix", "system", *_TARGET_FIELDS)
    return Records(path, Columns({"text": column}, optional), form, encoding=encoding)


def read_texts(
    source: str | os.PathLike[str] | Iterable[Any], prefix: str | None, target: str | None
) -> list[Text]:
    """`prefix` and `target` take the place of the records' own."""
    if isinstance(source, str | os.PathLike):
        source = read_file(Path(source))
    if isinstance(source, Records):
        records = (_restored(x) if source.format == Format.csv else x for x in source)
    else:
        records = (Record(_fields(item), f"text {i}") for i, item in enumerate(source))
    texts = [_text(record, prefix, target) for record in records]
    if not texts:
        raise ValueError("there are no texts to evaluate")
    return texts


def _restored(row: Record) -> Record:
    return Record(from_table(row.fields), row.place) if "format_version" in row.fields else row


def _fields(item: Any) -> dict[str, Any]:
    return (
        {"text": item}
        if isinstance(item, str)
        else dict(item if isinstance(item, Mapping) else vars(item))
    )


def _objects(items: Any) -> list[Mapping[str, Any]]:
    return [x for x in items if isinstance(x, Mapping)] if isinstance(items, list) else []


def _text(record: Record, prefix: str | None, target: str | None) -> Text:
    fields = {name: value for name, value in record.fields.items() if value not in (None, "")}
    if not isinstance(text := record.fields.get("text"), str):
        raise ValueError(f"{record.place}: 'text' must be a string, not {text!r}")
    for name in ("text", "prompt"):
        if isinstance(value := fields.get(name), str) and re.search("[\ud800-\udfff]", value):
            raise ValueError(f"{record.place}: the {name} holds half a character, as if it was cut")
    if str(version := fields.get("format_version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise ValueError(f"{record.place}: format version {version} is unknown; upgrade lapa2_ext")
    if isinstance(fields.get("prompt"), list):  # a Result of a chat
        fields["messages"] = fields["prompt"]
        fields["prompt"] = "".join(words_of(_objects(fields["messages"]), "user")[-1:])
    systems = words_of(_objects(fields.get("messages")), *SYSTEM_ROLES)
    spans = _objects(fields.get("spans"))
    prefixes = prefix or [x["text"] for x in spans if isinstance(x.get("text"), str)]
    prefixes = prefixes or fields.get("prefix") or fields.get("system") or systems
    own_target = next((fields[name] for name in _TARGET_FIELDS if name in fields), None)
    found = {plain(str(name)): value for name, value in fields.items()}
    reasoning = fields.get("reasoning") if "token_ids" in record.fields else None  # of a Result
    return Text(
        text.removeprefix(reasoning or reasoning_in(text)),
        prompt=str(fields["prompt"]) if "prompt" in fields else None,
        prefixes=[str(x) for x in (prefixes if isinstance(prefixes, list) else [prefixes])],
        target=target or (None if own_target is None else str(own_target)),
        is_reply="system" in fields or isinstance(fields.get("messages"), list),
        model=fields.get("model"),
        place=record.place,
        reference=next((str(found[name]) for name in _REFERENCE_FIELDS if name in found), None),
        length=found.get("length"),
        is_summary="long_input" in record.fields and "format_version" in fields,
    )
