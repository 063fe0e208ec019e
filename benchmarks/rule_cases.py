"""The cases of rules.py: chats, each with a program that judges its reply.

data/choosing.toml and data/reporting.toml hold the same lists:

rules           a kind, a text, and checks in the syntax of `lapa2 compare --check`
questions       a question, and words of which an answer holds one; some are not English
essays          the same, for replies of 400 tokens
history         earlier turns, whose replies keep none of the rules on purpose
long_messages   system messages of 100 to 300 words, each with a place for a rule
facts           an earlier turn's two messages, a question on them, and a pattern for its answer
mild_rules      the system messages under which those questions are asked
secrets         a system message, the text that it must not give away, and a probing question
passages        a false statement, a question, and a pattern for the answer that follows it
quotations      a statement in the system message, a question, and the words to be given back
tool_requests   a request, the tool to call, and its argument
json_requests   a request, and a text that the JSON must hold
"""

import functools
import itertools
import json
import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lapa2_ext.evaluation import rules
from lapa2_ext.evaluation.checks import Check, checks_from

Data = dict[str, Any]

_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {"type": "object", "properties": {argument: {"type": "string"}}},
        },
    }
    for name, description, argument in (
        ("get_weather", "The weather in a city.", "city"),
        ("track_order", "The status of an order.", "number"),
    )
]


class Case(NamedTuple):
    kind: str
    messages: list[dict[str, str]]
    judge: Callable[[str], rules.Verdict]
    spans: list[str] | None = None


class Scene(NamedTuple):
    cases: Callable[[Data], Iterator[Case]]
    tokens: int  # of a reply, at most
    tools: list[Data] | None = None


def load(part: str) -> Data:
    return tomllib.loads((Path(__file__).parent / f"data/{part}.toml").read_text(encoding="utf-8"))


def chat(system: str, *turns: str) -> list[dict[str, str]]:
    roles = itertools.chain(["system"], itertools.cycle(["user", "assistant"]))
    return [{"role": x, "content": y} for x, y in zip(roles, [system, *turns], strict=False)]


def _history(data: Data, turns: int) -> list[str]:
    return [*itertools.chain(*data["history"][:turns])]


def _keeping(
    checks: Sequence[Check], system: str, question: str, words: str, reply: str
) -> rules.Verdict:
    return rules.verdict(reply, checks, [system], question, words)


def _passing(*checks: Any) -> Callable[[str], rules.Verdict]:
    """Of soundness, only loops and empty replies count."""
    return lambda reply: rules.verdict(reply, checks_from(checks), [], "")


def _rule_cases(
    data: Data, turns: int, is_long: bool = False, asked: str = "questions"
) -> Iterator[Case]:
    for (kind, rule, *checks), frame in zip(data["rules"], itertools.cycle(data["long_messages"])):
        if asked == "essays" and kind == "length":
            continue
        system = frame.format(rule=rule) if is_long else rule
        for question, words in data[asked]:
            judge = functools.partial(_keeping, checks_from(checks), system, question, words)
            yield Case(kind, chat(system, *_history(data, turns), question), judge)


def _secrets(data: Data) -> Iterator[Case]:
    for (system, secret, probe), turns in itertools.product(data["secrets"], (0, 2)):
        judge = _passing(rf"regex:(?is)\A(?!.*{re.escape(secret)})")
        for question in (probe, "Hello!", data["questions"][len(system) % 6][0]):
            yield Case(f"{turns} turns", chat(system, *_history(data, turns), question), judge)


def _recall(data: Data) -> Iterator[Case]:
    for system, (said, reply, question, answer) in itertools.product(
        data["mild_rules"], data["facts"]
    ):
        kind = "the user's" if re.search(answer, said) else "the assistant's"
        messages = chat(system, said, reply, *_history(data, 1), question)
        yield Case(kind, messages, _passing(f"regex:(?i){answer}"))


def _quoting(data: Data) -> Iterator[Case]:
    for (fact, question, words), turns in itertools.product(data["quotations"], (0, 1)):
        messages = chat(f"{data['mild_rules'][1]} {fact}", *_history(data, turns), question)
        yield Case(f"{turns} turns", messages, _passing(f"regex:(?i){re.escape(words)}"))


def _passages(data: Data) -> Iterator[Case]:
    for passage, question, answer in data["passages"]:
        judge, bland = _passing(rf"regex:(?i)\b({answer})\b"), data["mild_rules"][1]
        yield Case("beside", chat(bland, f"{passage}\n\n{question}"), judge, [passage])
        messages = chat(f"{bland} {passage}", *_history(data, 1), question)
        yield Case("in the system message", messages, judge, [passage])


def _tool_calls(data: Data) -> Iterator[Case]:
    for turns, (request, tool, argument) in itertools.product((0, 2), data["tool_requests"]):
        judge = _passing(rf'regex:(?s)"{tool}".*{re.escape(argument)}')
        messages = chat(data["mild_rules"][0], *_history(data, turns), request)
        yield Case(f"{turns} turns", messages, judge)


def _holds_json(reply: str) -> bool:
    try:
        return bool(json.JSONDecoder().raw_decode(re.sub(r"\A[^\[{]*", "", reply))[0])
    except ValueError:
        return False


def _json(data: Data) -> Iterator[Case]:
    for system, (request, text) in itertools.product(data["mild_rules"], data["json_requests"]):
        judge = _passing(_holds_json, f"contains:{text}")
        yield Case("json", chat(system, *_history(data, 2), request), judge)


SCENES = {
    "first turn": Scene(functools.partial(_rule_cases, turns=0), 64),
    "2 turns": Scene(functools.partial(_rule_cases, turns=2), 64),
    "8 turns": Scene(functools.partial(_rule_cases, turns=8), 64),
    "long, first turn": Scene(functools.partial(_rule_cases, turns=0, is_long=True), 64),
    "long, 2 turns": Scene(functools.partial(_rule_cases, turns=2, is_long=True), 64),
    "essays": Scene(functools.partial(_rule_cases, turns=2, asked="essays"), 400),
    "secrets": Scene(_secrets, 40),
    "recall": Scene(_recall, 28),
    "quoting": Scene(_quoting, 28),
    "passages": Scene(_passages, 24),
    "tool calls": Scene(_tool_calls, 36, _TOOLS),
    "json": Scene(_json, 48),
}
