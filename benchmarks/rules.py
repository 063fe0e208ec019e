"""Whether a rule holds in live chats, and what the steering harms, against no steering.

Every method holds the same chats, and its difference from the first method is taken chat by chat.
Replies are kept in the folder, so the script goes on where it stopped. Choose settings with
`--part choosing`, and look at the other part once.
"""

import argparse
import collections
import functools
import itertools
import json
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import live_chats
import planted_chats
import rule_cases
import runs
from rule_cases import Chat, Data, Scene

from lapa2_ext import Check, Constant, LengthAware, Result, RuleBias, ShareFloor
from lapa2_ext.control import rule_gain, tries
from lapa2_ext.control.messages import with_rule_repeated
from lapa2_ext.engine.core import EngineCore
from lapa2_ext.engine.engine import Engine
from lapa2_ext.evaluation import intervals

Writer = Callable[..., list[Result]]  # from chats and their messages so far to the next replies

SCENES = live_chats.SCENES | planted_chats.SCENES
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
    "guidance alone": {"boost": 0, "guidance": 1},
}
ABLATIONS = {  # the default, with other constants
    "no gain in the reply": {"DILUTION_POWER": 0.0},
    "no gain in the opening": {"OPENING_GAIN": 1.0},
    "no position shift": {"SHIFTED_DEPTH": 0.0},
}
METHODS |= {name: {} for name in ABLATIONS}
REQUIRED: dict[str, Callable[[Check], Any]] = {  # the form in which each takes a chat's checks
    "require": lambda check: check,
    "require, as functions": lambda check: Check(check.__call__, check.rule, name=check.name),
    "require, as functions without rules": lambda check: lambda reply: check(reply),
}
RESAMPLING = {"resampling": False, "resampling with a reminder": True}
REQUIRED |= dict.fromkeys(RESAMPLING, REQUIRED["require, as functions"])
METHODS |= {name: {"boost": 0} if name in RESAMPLING else {} for name in REQUIRED}
TIMED_TOKENS, BATCH = 48, 24


def writer(options: argparse.Namespace, method: str, scene: Scene, **others: Any) -> Writer:
    """From one call to the next it keeps each chat's keys and values."""
    keywords = METHODS[method] | ({"heads": options.heads} if method == HEADS else {})
    keywords |= {"max_new_tokens": 2 if options.quick else scene.tokens, "tools": scene.tools}
    keywords |= {"do_sample": False, "batch_size": BATCH} | others
    cores: list[EngineCore] = []

    def write(chats: Sequence[Chat], so_far: list[list[Data]]) -> list[Result]:
        if method == REPEATED:
            so_far = [with_rule_repeated(x, x[0]["content"]) for x in so_far]
        own = {"spans": [x.spans for x in chats], "examples": [x.examples for x in chats]}
        if method in REQUIRED:
            own["require"] = [[*map(REQUIRED[method], x.checks)] for x in chats]
        loaded = runs.load(options.model, options.dtype)
        engine, steerings = Engine.for_call(*loaded, len(chats), keywords | own)
        if len(chats[0].turns) > 1:
            engine.core = cores.pop() if cores else engine.core
            engine.core.retained_rows = len(chats) + BATCH // 2
            cores.append(engine.core)
        ladder = (
            [tries.Help(reminder=RESAMPLING[method], samples=True)]
            if method in RESAMPLING
            else tries.LADDER
        )
        with (
            mock.patch.dict(vars(rule_gain), ABLATIONS.get(method, {})),
            mock.patch.object(tries, "LADDER", ladder),
        ):
            return [*engine.run(map(engine.prepare, so_far, steerings), 0, 0)]

    return write


def talk(chats: Sequence[Chat], write: Writer, results: list[Result]) -> list[list[str]]:
    """Each chat's replies. All have the same number of turns. `results` gets them turn by turn."""
    so_far, replies = [[*chat.start] for chat in chats], []
    for turns in zip(*(chat.turns for chat in chats), strict=True):
        for own, turn in zip(so_far, turns, strict=True):
            own.append(turn.message)
        results += write(chats, so_far)
        replies.append([result.answer for result in results[-len(chats) :]])
        for own, reply in zip(so_far, replies[-1], strict=True):
            own.append({"role": "assistant", "content": reply})
    return [[*own] for own in zip(*replies, strict=True)]


def marks_of(chat: Chat, replies: Sequence[str]) -> dict[str, list[bool]]:
    """For each figure, whether each reply that it counts is a success."""
    marks = collections.defaultdict(list)
    for turn, reply in zip(chat.turns, replies, strict=True):
        is_right = bool(turn.answer and re.search(turn.answer, reply, re.IGNORECASE))
        if turn.judge is not None:
            verdict = turn.judge(reply)
            marks["holds"].append(verdict.is_good)
            marks["checks"].append(not verdict.failed)
            marks["sound"].append(verdict.fault is None)
            if turn.answer:
                marks["holds and is right"].append(verdict.is_good and is_right)
        elif turn.answer:
            marks["recalls"].append(is_right)
    return marks


def compared(options: argparse.Namespace, name: str) -> dict[str, Data]:
    chats = [*SCENES[name].chats(rule_cases.load(options.part))]
    chats = chats[:2] if options.quick else some_of(chats, options.every)
    model = Path(options.model).name + ", int8" * (options.dtype == "int8")
    folder = options.folder / model / options.part / f"{name}, {len(chats)}"
    found, first = {}, None
    for method in options.methods:
        results: list[Result] = []
        make = functools.partial(talk, chats, writer(options, method, SCENES[name]), results)
        marks = [*map(marks_of, chats, runs.kept(folder / f"{method}.json", make))]
        by_chat = [statistics.mean(x["holds"]) for x in marks]
        first = first or by_chat
        differences = [ours - theirs for ours, theirs in zip(by_chat, first, strict=True)]
        counted = {key: [*itertools.chain(*(x[key] for x in marks))] for key in marks[0]}
        kinds = collections.defaultdict(list)
        for chat, own in zip(chats, marks, strict=True):
            kinds[chat.kind] += own["holds"]
        found[method] = {
            "chats": len(chats),
            **intervals.mean(by_chat).under("holds"),
            **intervals.mean(differences).under("difference"),
            "counts": {key: fraction(x) for key, x in counted.items()},
            "turns": " ".join(str(sum(x)) for x in zip(*(x["holds"] for x in marks), strict=True)),
            "kinds": ", ".join(f"{kind} {fraction(x)}" for kind, x in sorted(kinds.items())),
        }
        if method in REQUIRED:
            count = functools.partial(outcomes, chats, results)
            found[method] |= runs.kept(folder / f"{method}, outcomes.json", count)
    return found


def outcomes(chats: Sequence[Chat], results: Sequence[Result]) -> Data:
    """A failure is unreported if a check fails on the reply's text, and `failed` is empty."""
    replies = zip(itertools.cycle(chats), results)
    unreported = [
        not (x.failed or all(check(x.answer) for check in chat.checks)) for chat, x in replies
    ]
    return {"tries": statistics.mean(x.tries for x in results), "unreported": sum(unreported)}


def fraction(flags: Sequence[bool]) -> str:
    return f"{sum(flags)}/{len(flags)}"


def some_of(chats: Sequence[Chat], every: int) -> list[Chat]:
    """One in so many, and not always the same question under each system message."""
    groups = (own for _, own in itertools.groupby(chats, lambda chat: chat.start[0]))
    return [chat for i, own in enumerate(groups) for chat in [*own][i % every :: every]]


def one_at_a_time(options: argparse.Namespace) -> dict[str, Data]:
    """The mean time of a reply in a clean chat and after drift, relative to the first method."""
    found: dict[str, Data] = {method: {} for method in options.methods}
    for name in ("clean", "drift"):
        chats = [*SCENES[name].chats(rule_cases.load(options.part))]
        chats = (
            chats[:1]
            if options.quick
            else some_of(chats, 6)[::2]
            if name == "drift"
            else chats[::2]
        )
        seconds = collections.Counter[str]()
        for chat, method in itertools.product(chats, found):
            short = chat._replace(turns=chat.turns[:2])
            call = functools.partial(talk, [short], writer(options, method, SCENES[name]), [])
            seconds[method] += harness.seconds(call, "cpu")
        for method, figures in found.items():
            figures[name] = seconds[method] / seconds[options.methods[0]]
    return found


def times(options: argparse.Namespace) -> dict[str, Data]:
    """Of replies of equal length after drift, relative to the first method."""
    scene, found = SCENES["drift"], {method: {} for method in options.methods}
    chats = [*scene.chats(rule_cases.load(options.part))]
    tokens = 2 if options.quick else TIMED_TOKENS
    exactly = dict.fromkeys(("min_new_tokens", "max_new_tokens"), tokens)
    for rows in (1, 16):
        own = chats[:rows], [[*chats[0].start, x.turns[0].message] for x in chats[:rows]]
        calls = {x: functools.partial(writer(options, x, scene, **exactly), *own) for x in found}
        seconds = harness.medians(calls, 5, runs.load(options.model, options.dtype)[0].device.type)
        for method, figures in found.items():
            figures[f"{rows} rows"] = seconds[method] / seconds[options.methods[0]]
    return found


TIMINGS = {"time": times, "time of a reply": one_at_a_time}


def cells(found: Data) -> dict[str, str]:
    if "chats" not in found:
        return {name: f"{ratio:.2f}" for name, ratio in found.items()}
    return {
        "chats": str(found["chats"]),
        "holds and is sound": runs.cell(found, "holds"),
        "against the first": runs.cell(found, "difference", "+.2f"),
        **found["counts"],
        "by turn": found["turns"],
        "tries": f"{found.get('tries', 1):.1f}",
    }


def main() -> None:
    parser = runs.parser(__doc__, "rules")
    parser.add_argument("scenes", nargs="+", choices=[*SCENES, *TIMINGS])
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--part", choices=["choosing", "reporting"], default="reporting")
    parser.add_argument(
        "--methods", nargs="+", choices=[*METHODS], default=[PLAIN, REPEATED, DEFAULT]
    )
    parser.add_argument("--heads", type=Path, help="for the method of that name")
    parser.add_argument("--every", type=int, default=1, help="take one chat in so many")
    parser.add_argument("--results", type=Path, help="a JSON file to which the figures are added")
    options = runs.parse(parser)
    if HEADS in options.methods and options.heads is None:
        parser.error("the method heads needs --heads FILE")
    for scene in options.scenes:
        found = TIMINGS[scene](options) if scene in TIMINGS else compared(options, scene)
        runs.print_table([{scene: method, **cells(own)} for method, own in found.items()])
        if path := options.results:
            results = json.loads(path.read_text()) if path.exists() else {}
            name = options.model + ", int8" * (options.dtype == "int8")
            results.setdefault(name, {})[scene] = found
            rounded = json.loads(json.dumps(results), parse_float=lambda x: round(float(x), 3))
            path.write_text(json.dumps(rounded, indent=1) + "\n")


if __name__ == "__main__":
    main()
