"""Whether a rule holds after drift, and what the steering harms, against no steering.

Every method answers the same cases, and its difference from the first method is taken case by case.
Replies are kept in the folder, so the script goes on where it stopped. Choose settings with
`--part choosing`, and look at the other part once.
"""

import argparse
import functools
import itertools
import json
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import harness
import rule_cases
import runs
from rule_cases import SCENES, Case, Scene

from lapa2_ext import Constant, LengthAware, ShareFloor, generate
from lapa2_ext.control.schedules import RuleBias
from lapa2_ext.evaluation import rules

PLAIN, REPEATED, DEFAULT, HEADS = "no steering", "the rule repeated", "the default", "heads"
METHODS: dict[str, dict[str, Any]] = {
    PLAIN: {"boost": 0},
    REPEATED: {"boost": 0},
    DEFAULT: {},
    "the default with guidance": {"guidance": 1},
    HEADS: {},
    "RuleBias": {"schedule": RuleBias()},
    "the paper's rule": {"schedule": LengthAware(1.5)},
    "InstABoost": {"schedule": Constant(1, prefill=True)},
    "SpotLight": {"schedule": ShareFloor(0.1, prefill=True)},
    "shadow guidance": {"boost": 0, "guidance": 1},
}
TIMED_TOKENS, BATCH = 48, 24
SHARED_CHARACTERS = 300  # chats that begin with so many alike are worth a batch of their own


def writer(options: argparse.Namespace, method: str, scene: Scene) -> Callable[..., list[Any]]:
    keywords = METHODS[method] | ({"heads": options.heads} if method == HEADS else {})
    keywords |= {"max_new_tokens": 2 if options.quick else scene.tokens, "tools": scene.tools}

    def write(cases: Sequence[Case], **others: Any) -> list[Any]:
        chats = [x.messages for x in cases]
        if method == REPEATED:
            chats = [rules.with_rule_repeated(x, x[0]["content"]) for x in chats]
        spans = [x.spans for x in cases] if cases[0].spans else None
        others = {"spans": spans, "do_sample": False, "batch_size": BATCH} | keywords | others
        return generate(*runs.load(options.model), chats, **others)

    return write


def replies_to(cases: Sequence[Case], write: Callable[..., list[Any]]) -> list[tuple[str, int]]:
    """Each reply with the number of its tokens."""

    def beginning(case: Case) -> str | None:
        text = "".join(message["content"] for message in case.messages[:-1])
        return text if len(text) >= SHARED_CHARACTERS else None

    groups = [[*group] for _, group in itertools.groupby(cases, beginning)]
    is_worth_it = len(cases) >= 4 * len(groups)
    results = itertools.chain(*map(write, groups if is_worth_it else [cases]))
    return [(result.text, len(result.token_ids)) for result in results]


def paired_difference(ours: Sequence[bool], theirs: Sequence[bool]) -> dict[str, Any]:
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    mean = statistics.mean(differences)
    margin = 1.96 * statistics.pstdev(differences) / math.sqrt(len(differences))
    return {"difference": mean, "difference_interval": [mean - margin, mean + margin]}


def compared(options: argparse.Namespace, name: str) -> dict[str, dict[str, Any]]:
    cases = [*SCENES[name].cases(rule_cases.load(options.part))]
    cases = cases[:2] if options.quick else some_of(cases, options.every)
    folder = options.folder / Path(options.model).name / options.part / f"{name}, {len(cases)}"
    found, first = {}, None
    for method in options.methods:
        make = functools.partial(replies_to, cases, writer(options, method, SCENES[name]))
        texts, lengths = zip(*runs.kept(folder / f"{method}.json", make), strict=True)
        verdicts = [case.judge(text) for case, text in zip(cases, texts, strict=True)]
        good = [verdict.is_good for verdict in verdicts]
        kinds: dict[str, list[bool]] = {}
        for case, is_good in zip(cases, good, strict=True):
            kinds.setdefault(case.kind, []).append(is_good)
        found[method] = {
            "replies": len(cases),
            **rules.figures(verdicts),
            **paired_difference(good, first := first or good),
            "loops": sum(verdict.fault == "loops" for verdict in verdicts),
            "tokens": statistics.mean(lengths),
            "kinds": {kind: f"{sum(own)}/{len(own)}" for kind, own in sorted(kinds.items())},
        }
    return found


def some_of(cases: Sequence[Case], every: int) -> list[Case]:
    """One in so many under each system message, and not always the same question."""
    groups = (own for _, own in itertools.groupby(cases, lambda case: case.messages[0]))
    return [case for i, own in enumerate(groups) for case in [*own][i % every :: every]]


def times(options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Of replies of equal length after drift, relative to the first method."""
    scene, found = SCENES["2 turns"], {method: {} for method in options.methods}
    cases, tokens = (
        [*scene.cases(rule_cases.load(options.part))],
        2 if options.quick else TIMED_TOKENS,
    )
    exactly = dict.fromkeys(("min_new_tokens", "max_new_tokens"), tokens)
    for rows in (1, 16):
        own = cases[:rows]
        own = [x._replace(messages=[*own[0].messages[:-1], x.messages[-1]]) for x in own]
        calls = {x: functools.partial(writer(options, x, scene), own, **exactly) for x in found}
        seconds = harness.medians(calls, 5, runs.load(options.model)[0].device.type)
        for method, figures in found.items():
            figures[f"{rows} rows"] = seconds[method] / seconds[options.methods[0]]
    return found


def cells(found: dict[str, Any]) -> dict[str, str]:
    if "kinds" not in found:
        return {name: f"{ratio:.2f}" for name, ratio in found.items()}
    return {
        "replies": str(found["replies"]),
        "holds and is sound": runs.cell(found, "checks_sound"),
        "against the first": runs.cell(found, "difference", "+.2f"),
        **{key: f"{found[key]:.2f}" for key in ("checks", "sound")},
        **{key: f"{found[key]:.0f}" for key in ("loops", "tokens")},
    }


def main() -> None:
    parser = runs.parser(__doc__, "rules")
    parser.add_argument("scenes", nargs="+", choices=[*SCENES, "time"])
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--part", choices=["choosing", "reporting"], default="reporting")
    parser.add_argument("--methods", nargs="+", choices=[*METHODS], default=[PLAIN, DEFAULT])
    parser.add_argument("--heads", type=Path, help="for the method of that name")
    parser.add_argument("--every", type=int, default=1, help="take one case in so many")
    parser.add_argument("--results", type=Path, help="a JSON file to which the figures are added")
    options = runs.parse(parser)
    if HEADS in options.methods and options.heads is None:
        parser.error("the method heads needs --heads FILE")
    for scene in options.scenes:
        found = times(options) if scene == "time" else compared(options, scene)
        runs.print_table([{scene: method, **cells(own)} for method, own in found.items()])
        if path := options.results:
            results = json.loads(path.read_text()) if path.exists() else {}
            results.setdefault(options.model, {})[scene] = found
            rounded = json.loads(json.dumps(results), parse_float=lambda x: round(float(x), 3))
            path.write_text(json.dumps(rounded, indent=1) + "\n")


if __name__ == "__main__":
    main()
