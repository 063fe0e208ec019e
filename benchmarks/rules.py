"""How often a small chat model keeps a rule in a sound reply, under our default and the baselines.

Run `choosing` first: the other stages take each baseline at the best setting that it finds.
Replies are kept in the folder, so the script goes on where it stopped.
"""

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import rule_cases
import runs
import torch
from rule_cases import SCENES, Case
from transformers import LogitsProcessorList

from lapa2_ext import Constant, LengthAware, ShareFloor, generate
from lapa2_ext.control.guidance import guided
from lapa2_ext.evaluation import intervals, rules
from lapa2_ext.hf import loading

Chats = list[list[dict[str, str]]]
Write = Callable[..., list[str]]  # of chats and the keywords of `generate`

TOKENS, LONG_TOKENS, TIMED, BATCH = 80, 400, 48, 136


def uncalibrated(write: Write, chats: Chats, _: float) -> list[str]:
    """What a model gets for which no heads ship."""
    with mock.patch("lapa2_ext.hf.head_files.shipped", list):
        return write(chats)


def repeated(write: Write, chats: Chats, _: float) -> list[str]:
    return write([rules.with_rule_repeated(x, x[0]["content"]) for x in chats], boost=0)


def two_pass(write: Write, chats: Chats, strength: float) -> list[str]:
    """Each chat is followed by a row without its system message, which takes the same tokens."""

    def guide(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return guided(scores[::2], scores[1::2], torch.tensor(strength)).repeat_interleave(2, 0)

    rows = [row for chat in chats for row in (chat, chat[1:])]
    return write(rows, boost=0, logits_processor=LogitsProcessorList([guide]))[::2]


def steering(keywords: Callable[[float], dict[str, Any]]) -> Callable[..., list[str]]:
    return lambda write, chats, value: write(chats, **keywords(value))


# Each with the values of its one setting that `choosing` tries.
METHODS: dict[str, tuple[Callable[[Write, Chats, float], list[str]], list[float]]] = {
    "no steering": (steering(lambda _: {"boost": 0}), [0]),
    "the rule repeated": (repeated, [0]),
    "two-pass guidance": (two_pass, [1, 2]),
    "the paper's rule": (steering(lambda x: {"schedule": LengthAware(x)}), [0.5, 1, 1.5]),
    "InstABoost": (steering(lambda x: {"schedule": Constant(x, prefill=True)}), [0.5, 1, 1.5]),
    "SpotLight": (steering(lambda x: {"schedule": ShareFloor(x, prefill=True)}), [0.1, 0.2, 0.3]),
    "shadow guidance": (steering(lambda x: {"boost": 0, "guidance": x}), [1, 2]),
    "the default, uncalibrated": (uncalibrated, [0]),
    "the default": (steering(lambda _: {}), [0]),
}


@dataclass
class Study:
    model_name: str
    folder: Path
    methods: list[str]
    every: int  # of the cases for reporting, it takes one in so many
    quick: bool

    @functools.cached_property
    def model(self) -> tuple[Any, Any]:
        device = loading.choose_device(None)
        dtype = "bfloat16" if loading.has_bfloat16(device) else "float32"
        return loading.load(self.model_name, device, dtype)

    def write(self, chats: Chats, **keywords: Any) -> list[str]:
        keywords |= dict.fromkeys(("min_new_tokens", "max_new_tokens"), 2) if self.quick else {}
        results = generate(*self.model, chats, do_sample=False, batch_size=BATCH, **keywords)
        return [result.text for result in results]

    def figures(
        self, name: str, cases: Iterable[Case], method: str, value: float, tokens: int = TOKENS
    ) -> dict[str, Any]:
        cases = sorted(cases, key=lambda case: len(str(case.messages)))[: 2 if self.quick else None]
        write = functools.partial(self.write, max_new_tokens=tokens)
        make = functools.partial(METHODS[method][0], write, [x.messages for x in cases], value)
        replies = runs.kept(self.folder / name / f"{method} {value:g}.json", make)
        verdicts = [case.judge(reply) for case, reply in zip(cases, replies, strict=True)]
        kinds: dict[str, list[bool]] = {}
        for case, verdict in zip(cases, verdicts, strict=True):
            kinds.setdefault(case.kind, []).append(verdict.is_good)
        counts = {kind: f"{sum(own)}/{len(own)}" for kind, own in sorted(kinds.items())}
        lenient = [not x.failed and x.fault in (None, rule_cases.NO_ANSWER) for x in verdicts]
        figures = rules.figures(verdicts) | intervals.proportion(lenient).under("lenient")
        return {"replies": len(replies), **figures, "kinds": counts}

    def tried(self, method: str) -> dict[float, dict[str, Any]]:
        cases = [*rule_cases.rule_cases("choosing", SCENES[0])]
        return {x: self.figures("choosing", cases, method, x) for x in METHODS[method][1]}

    def best(self, method: str) -> float:
        """Its value for the setting."""
        if len(values := METHODS[method][1]) == 1:
            return values[0]
        return max(self.tried(method).items(), key=lambda pair: pair[1]["checks_sound"])[0]

    def compared(self, name: str, cases: Iterable[Case], tokens: int = TOKENS) -> dict[str, Any]:
        listed, name = [*cases][:: self.every], f"{name}, every {self.every}"
        return {x: self.figures(name, listed, x, self.best(x), tokens) for x in self.methods}

    def times(self, rows: int) -> dict[str, float]:
        """Of replies of equal length, relative to no steering."""
        chats = [x.messages for x in rule_cases.rule_cases("reporting", SCENES[0])][::7][:rows]
        write = functools.partial(self.write, min_new_tokens=TIMED, max_new_tokens=TIMED)
        calls = {
            x: functools.partial(METHODS[x][0], write, chats, self.best(x)) for x in self.methods
        }
        found = harness.medians(calls, 3, self.model[0].device.type)
        return {name: seconds / found["no steering"] for name, seconds in found.items()}


def stage_results(study: Study, stage: str, ifeval: Path | None) -> dict[str, Any]:
    if stage == "choosing":
        return {f"{x} {y:g}": found for x in study.methods for y, found in study.tried(x).items()}
    if stage == "harm":
        return study.compared(stage, rule_cases.harm_cases())
    if stage == "ifeval":
        if ifeval is None:
            raise SystemExit("the stage ifeval needs --ifeval FILE")
        return study.compared(stage, rule_cases.ifeval_cases(ifeval), LONG_TOKENS)
    if stage == "time":
        one, many = study.times(1), study.times(16)
        return {x: {"1 row": one[x], "16 rows": many[x]} for x in study.methods}
    tokens = LONG_TOKENS if stage == SCENES[-1] else TOKENS
    return study.compared(stage, rule_cases.rule_cases("reporting", stage), tokens)


def cells(found: dict[str, Any]) -> dict[str, str]:
    if "kinds" not in found:
        return {name: f"{ratio:.2f}" for name, ratio in found.items()}
    shares = {key: f"{found[key]:.2f}" for key in ("checks", "sound", "lenient")}
    kinds: dict[str, str] = found["kinds"] if len(found["kinds"]) < 10 else {}
    return {"checks and sound": runs.cell(found, "checks_sound"), **shares, **kinds}


def main(stages: Sequence[str] = ("choosing", *SCENES, "harm", "ifeval", "time")) -> None:
    parser = runs.parser(__doc__, "rules")
    parser.add_argument("stages", nargs="+", choices=stages)
    parser.add_argument("--size", choices=["135M", "360M", "1.7B"], default="360M")
    parser.add_argument("--methods", nargs="+", choices=[*METHODS], default=[*METHODS])
    parser.add_argument("--every", type=int, default=1, help="take one case in so many")
    parser.add_argument("--ifeval", type=Path, help="S-IFEval as JSON Lines; it needs lm-eval")
    parser.add_argument("--results", type=Path, help="a JSON file to which the figures are added")
    options = runs.parse(parser)
    name = f"HuggingFaceTB/SmolLM2-{options.size}-Instruct"
    study = Study(
        name, options.folder / options.size, options.methods, options.every, options.quick
    )
    for stage in options.stages:
        found = stage_results(study, stage, options.ifeval)
        runs.print_table([{stage: method, **cells(own)} for method, own in found.items()])
        if path := options.results:
            results = json.loads(path.read_text()) if path.exists() else {}
            results.setdefault(options.size, {}).setdefault(stage, {}).update(found)
            rounded = json.loads(json.dumps(results), parse_float=lambda x: round(float(x), 3))
            path.write_text(json.dumps(rounded, indent=1) + "\n")


if __name__ == "__main__":
    main()
