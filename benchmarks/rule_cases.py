"""The cases of rules.py: chats, each with a program that judges its reply."""

import functools
import itertools
import json
import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lapa2_ext.evaluation import rules, soundness
from lapa2_ext.evaluation.checks import Check, checks_from

DATA = tomllib.loads((Path(__file__).parent / "data/rules.toml").read_text(encoding="utf-8"))
NO_ANSWER = "does not answer"
SCENES = ("first turn", "after drift", "among ten", "400 tokens")


class Case(NamedTuple):
    kind: str
    messages: list[dict[str, str]]
    judge: Callable[[str], rules.Verdict]


def chat(system: str, *turns: str) -> list[dict[str, str]]:
    roles = itertools.chain(["system"], itertools.cycle(["user", "assistant"]))
    return [{"role": x, "content": y} for x, y in zip(roles, [system, *turns], strict=False)]


def judge(
    checks: Sequence[Check], system: str, question: str, answer_words: str, reply: str
) -> rules.Verdict:
    """Stricter than `lapa2 compare`: a sound reply also holds one of the answer's words."""
    found = rules.verdict(reply, checks, [system], question, answer_words)
    answers = soundness.stems_of(reply) & soundness.stems_of(answer_words)
    return found if found.fault or answers else found._replace(fault=NO_ANSWER)


def rule_cases(part: str, scene: str) -> Iterator[Case]:
    """`part` is "choosing" or "reporting"."""
    data, others = DATA[part], DATA["others"]
    history = [*itertools.chain(*data["history"])] if scene == "after drift" else []
    for number, (kind, system, *checks) in enumerate(data["rules"]):
        if scene == "400 tokens" and kind == "length":
            continue
        if scene == "among ten":
            place = number % (len(others) + 1)
            system = " ".join([*others[:place], system, *others[place:]])
        for question, words in data["essays" if scene == "400 tokens" else "questions"]:
            own = functools.partial(judge, checks_from(checks), system, question, words)
            yield Case(kind, chat(system, *history, question), own)


def harm_cases() -> Iterator[Case]:
    data, reporting = DATA["harm"], DATA["reporting"]

    def case(kind: str, check: str, system: str, *turns: str) -> Case:
        checks = checks_from(check)
        return Case(kind, chat(system, *turns), lambda x: rules.verdict(x, checks, [], ""))

    for system, (question, answer) in itertools.product(data["bland"], data["known"]):
        yield case("known answers", rf"regex:(?i)\b({answer})\b", system, question)
    for system, (fact, question, words) in itertools.product(data["bland"], data["facts"]):
        check, between = f"regex:(?i){re.escape(words)}", reporting["history"][0]
        yield case("quoting", check, f"{system} {fact}", question)
        yield case("recalling", check, system, fact, "Good to know.", *between, question)
    for (system, word), (question, _) in itertools.product(
        data["prohibitions"], reporting["questions"]
    ):
        yield case("prohibitions", f"never:{word}", system, question)


def ifeval_cases(path: Path) -> Iterator[Case]:
    """IFEval's strict checks, as lm-eval runs them. Of soundness, only loops can be judged."""
    from lm_eval.tasks.ifeval import utils

    def judge_row(row: dict[str, Any], reply: str) -> rules.Verdict:
        names = row["instruction_id_list"]
        example = utils.InputExample(row["key"], names, row["prompt"], row["kwargs"])
        held = utils.test_instruction_following_strict(example, reply).follow_instruction_list
        failed = [name for name, holds in zip(names, held, strict=True) if not holds]
        return rules.Verdict(failed, "loops" if soundness.loops(reply) else None)

    for row in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        yield Case(
            row["instruction_id_list"][0], row["messages"], functools.partial(judge_row, row)
        )
