"""The settings file: the keywords of `generate` as TOML. docs/settings.md describes it."""

import dataclasses
import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from lapa2_ext.checks.texts import nearest
from lapa2_ext.control import methods, values
from lapa2_ext.control.steering import IN_JSON, Steering
from lapa2_ext.records.outputs import write_whole
from lapa2_ext.records.reader import messages_in
from lapa2_ext.records.source import Source, blaming

FORMAT_VERSION = 1

_Test = tuple[str, Callable[[Any], bool]]  # what a value must be, in words and as a function
_METHODS: dict[str, Any] = {
    x.__name__: x for x in (methods.Prompt, methods.PreAdd, methods.Air, methods.Palette)
}


def _whole(least: float) -> _Test:
    return f"a whole number from {least} on", lambda x: type(x) is int and x >= least


def _list_of(what: str, kind: type) -> _Test:
    return f"a list of {what}", lambda x: type(x) is list and all(type(y) is kind for y in x)


def _number(what: str, holds: Callable[[float], bool]) -> _Test:
    return f"a number {what}", lambda x: type(x) in (int, float) and abs(x) < 1e9 and holds(x)


_TEXT: _Test = "a text", lambda x: type(x) is str and bool(x.strip())
_FLAG: _Test = "true or false", lambda x: type(x) is bool
_TEXTS, _IDS = _list_of("texts", str), _list_of("whole numbers", int)
# The settings that `Steering` does not check. None of them can name code, as a chat template would.
_OTHERS: dict[str, _Test] = {
    **dict.fromkeys(("model", "heads"), _TEXT),
    **dict.fromkeys(("do_sample", "reference_layout", "renormalize_logits"), _FLAG),
    **dict.fromkeys(("continue_final_message", "add_generation_prompt", "disable_compile"), _FLAG),
    **dict.fromkeys(
        ("max_new_tokens", "num_return_sequences", "num_beams", "batch_size"), _whole(1)
    ),
    **dict.fromkeys(("min_new_tokens", "top_k", "no_repeat_ngram_size", "seed"), _whole(0)),
    **dict.fromkeys(
        ("temperature", "repetition_penalty", "max_time"), _number("above 0", lambda x: x > 0)
    ),
    **dict.fromkeys(("top_p", "min_p", "typical_p"), _number("from 0 to 1", lambda x: 0 <= x <= 1)),
    **dict.fromkeys(("layers", "suppress_tokens", "begin_suppress_tokens"), _IDS),
    **dict.fromkeys(("tools", "documents"), _list_of("tables", dict)),
    "length_penalty": _number("", lambda _: True),
    "bad_words_ids": _list_of("lists of whole numbers", list),
    "eos_token_id": (f"a whole number or {_IDS[0]}", lambda x: type(x) is int or _IDS[1](x)),
    "stop_strings": (f"a text or {_TEXTS[0]}", lambda x: _TEXT[1](x) or _TEXTS[1](x)),
    "chat_template_kwargs": (
        "a table without a chat_template",
        lambda x: type(x) is dict and "chat_template" not in x,
    ),
}
_KEYS = ("format_version", *IN_JSON, "method", *_OTHERS)


def load_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The keywords for `generate` and `Chat` that a settings file holds, without its model."""
    return {name: value for name, value in read(Path(path)).items() if name != "model"}


def read(path: Path) -> dict[str, Any]:
    """With its model. Raises a ValueError that names the file and the cause."""
    text = "".join(Source(path).lines())
    with blaming(str(path)):
        try:
            given = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise ValueError(f"it is not valid TOML: {error}") from None
        if (version := given.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ValueError(
                f"its format_version is {version!r}, and this release reads {FORMAT_VERSION}"
            )
        if not given:
            raise ValueError("it holds no setting")
        if isinstance(examples := given.get("examples"), str):
            given["examples"] = messages_in(_beside(path, examples))
        settings = _checked(given)
    if "heads" in settings:
        settings["heads"] = str(_beside(path, settings["heads"]))
    if "model" in settings and (folder := _beside(path, settings["model"])).is_dir():
        settings["model"] = str(folder)
    return settings


def write(path: Path, settings: Mapping[str, Any], comment: str = "") -> None:
    """The settings must be those of `as_data`. Paths are written relative to the file."""
    given = {"format_version": FORMAT_VERSION, **settings}
    with blaming(f"cannot write {path}"):
        _checked(dict(settings))
    for name in ("model", "heads"):
        if name in given and Path(str(given[name])).exists():
            given[name] = os.path.relpath(str(given[name]), path.absolute().parent)
    lines = "".join(f"# {line}\n" for line in comment.splitlines())
    write_whole(path, (lines + tomli_w.dumps(given, multiline_strings=True)).encode())


def as_data(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Spans, schedules and checks as plain data, and no setting that is at its default."""
    data = {
        name: value for name, value in keywords.items() if name not in IN_JSON and value is not None
    }
    steering = Steering(**{name: keywords[name] for name in IN_JSON if name in keywords}).to_json()
    steering = {name: _without_none(value) for name, value in steering.items() if name in keywords}
    if method := data.get("method"):
        data["method"] = {"name": type(method).__name__, **_without_none(vars(method))}
    return steering | data | ({"heads": str(data["heads"])} if "heads" in data else {})


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_none(x) for name, x in value.items() if x is not None}
    return [*map(_without_none, value)] if isinstance(value, list | tuple) else value


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    settings = values.arguments("a settings file", given, _KEYS)
    for name in settings.keys() & _OTHERS.keys():
        if not _OTHERS[name][1](settings[name]):
            raise ValueError(
                f"{name} must be {_OTHERS[name][0].strip()}, not {settings[name]!r:.80}"
            )
    Steering.from_json({name: settings[name] for name in settings if name in IN_JSON})
    return settings | ({"method": _method(settings["method"])} if "method" in settings else {})


def _method(given: Any) -> methods.Method:
    arguments = dict(given) if isinstance(given, dict) else {"name": given}
    if (kind := _METHODS.get(name := str(arguments.pop("name", None)))) is None:
        wrong = f"{name!r:.40}{nearest(name, _METHODS)}"
        raise ValueError(f"a method's name must be one of {', '.join(_METHODS)}, not {wrong}")
    try:
        method: methods.Method = kind(
            **values.arguments(name, arguments, [x.name for x in dataclasses.fields(kind)])
        )
    except TypeError as error:
        raise ValueError(str(error)) from None
    return method


def _beside(file: Path, path: str) -> Path:
    return file.absolute().parent / Path(path).expanduser()
