"""`compare`: from prompts, checks and settings to a `Comparison`."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from lapa2_ext.checks.check import Check, checks_from
from lapa2_ext.comparison.cases import Case
from lapa2_ext.comparison.report import Comparison
from lapa2_ext.comparison.runs import PLAIN, REPEATED, Runner, name_of_unchanged, options_for
from lapa2_ext.control import values
from lapa2_ext.control.messages import Messages, checked_messages
from lapa2_ext.control.schedules import Schedule
from lapa2_ext.control.steering import Require, Steering
from lapa2_ext.engine.engine import Engine
from lapa2_ext.engine.generate import listed_prompts
from lapa2_ext.hf import support
from lapa2_ext.hf.head_files import heads_for
from lapa2_ext.hf.models import Model

Setting = Schedule | Mapping[str, Any]


def compare(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    prompts: str | Messages | Iterable[str | Messages],
    *,
    checks: Require = None,
    settings: Sequence[Setting] | Mapping[str, Setting] | None = None,
    drift: bool = False,
    samples: int | None = None,
    max_new_tokens: int = 256,
    evaluation: Mapping[str, Any] | None = None,
    seed: int = 0,
    **options: Any,
) -> Comparison:
    """Run the prompts without steering and under several settings.

    With checks, it counts the sound replies that pass, and tries repeating the rule too. Without,
    it records the boosted text's share of the attention as the text grows.

    Args:
        checks: descriptions such as "sentences<=3", functions of the reply, or `Check`s. A list
            of lists gives each prompt its own.
        settings: those to try, in a list or by name. Each is a schedule, or a dictionary of
            `generate`'s settings such as {"boost": 1.4}. By default, a few usual ones are tried.
        drift: put two turns that ignore the rule before each chat's own.
        samples: texts for each prompt. By default there are 16 in all, or with checks one greedy
            reply each.
        evaluation: without checks, the keywords of `evaluate` with which to measure the texts.
        options: those of `generate`, which all settings share.
    """
    listed = [x if isinstance(x, str) else checked_messages(x) for x in listed_prompts(prompts)]
    if not listed:
        raise ValueError("compare needs at least one prompt")
    by_row, shared = _checks_by_row(checks, len(listed)), Steering.take_from(options)
    if settings is None:
        own: dict[str, Any] = {
            name: shared.pop(name) for name in ("schedule", "alpha") if name in shared
        }
        settings = [own] if own else usual_settings(any(by_row), "heads" in shared, model)

    def cases_under(setting: Mapping[str, Any]) -> list[Case]:
        own = shared | dict(setting)
        own["heads"] = heads_for(model, own.get("heads"))
        cases = map(Case, listed, Steering.for_rows(len(listed), **own), by_row)
        return [case.after_drift() if drift else case for case in cases]

    cases = cases_under({})
    named = _by_name(settings, name_of_unchanged(cases))
    tried = {name: cases_under(setting) for name, setting in named.items()}
    options = options_for(cases, max_new_tokens, samples) | options
    engine = Engine(model, tokenizer, shared.get("method"), **options)
    runs, keywords = (
        Runner(engine, seed, evaluation).run(cases, tried),
        {PLAIN: {"boost": 0}, **named},
    )
    return Comparison(
        runs, bool(drift), settings=keywords, shared=shared | options, model=model.name_or_path
    )


def usual_settings(has_checks: bool, has_heads: bool, model: Model) -> list[dict[str, float]]:
    if has_checks:
        guided: list[dict[str, float]] = [{"guidance": 1}, {"boost": 0, "guidance": 2}]
        return [
            {},
            {"boost": 0.6},
            {"boost": 1.4},
            *guided * (support.unsupported_reason(model) is None),
        ]
    return [{}] if has_heads else [{"alpha": 0.5}, {"alpha": 1}, {}]


def _checks_by_row(given: Any, rows: int) -> list[list[Check]]:
    if not (values.is_list(given) and given and all(x is None or values.is_list(x) for x in given)):
        return [checks_from(given)] * rows
    if len(given) != rows:
        raise ValueError(f"checks has {len(given)} lists for {rows} prompts")
    return [checks_from(own) for own in given]


def _by_name(
    settings: Sequence[Setting] | Mapping[str, Setting], unchanged: str
) -> dict[str, Mapping[str, Any]]:
    named: dict[str, Mapping[str, Any]] = {}
    pairs = settings.items() if isinstance(settings, Mapping) else (("", x) for x in settings)
    for number, (name, setting) in enumerate(pairs, start=1):
        if not isinstance(setting, Schedule | Mapping):
            raise ValueError(f"a setting must be a schedule or a dictionary, not {setting!r}")
        setting = {"schedule": setting} if isinstance(setting, Schedule) else setting
        variable = Steering.take_from(dict(setting)).keys() - {"method"}
        if fixed := setting.keys() - variable:
            raise ValueError(f"a setting cannot hold {min(fixed)}; give it to compare itself")
        name = name or ", ".join(_written(*pair) for pair in setting.items()) or unchanged
        named[f"{name} ({number})" if name in (*named, PLAIN, REPEATED) else name] = setting
    if not named:
        raise ValueError("settings is empty; leave it out to try the usual ones")
    return named


def _written(name: str, value: Any) -> str:
    if not isinstance(value, Schedule):
        return f"{name}={value!r}"
    return repr(value) if dataclasses.is_dataclass(value) else type(value).__name__
