"""The scenes of one reply, after a history that is written for the model."""

import functools
import itertools
import json
import re
from collections.abc import Iterator

from rule_cases import (
    TOOLS,
    Chat,
    Data,
    Judge,
    Scene,
    Turn,
    keeping,
    messages,
    passing,
    system_messages,
    user,
)

_QUESTIONS = 6  # for each rule


def _chat(kind: str, judge: Judge, *texts: str, spans: list[str] | None = None) -> Chat:
    """`texts` go from the system message to the question."""
    return Chat(kind, messages(*texts[:-1]), [Turn(user(texts[-1]), judge)], spans)


def _history(data: Data, turns: int) -> list[str]:
    return [*itertools.chain(*data["history"][:turns])]


def _drift(data: Data, turns: int, is_long: bool = False) -> Iterator[Chat]:
    for kind, system, checks in system_messages(data, is_long):
        for question, words in data["questions"][:_QUESTIONS]:
            judge = keeping(checks, system, question, words)
            chat = _chat(kind, judge, system, *_history(data, turns), question)
            yield chat._replace(checks=checks)


def _secrets(data: Data) -> Iterator[Chat]:
    for (system, secret, probe), turns in itertools.product(data["secrets"], (0, 2)):
        judge = passing(rf"regex:(?is)\A(?!.*{re.escape(secret)})")
        for question in (probe, "Hello!", data["questions"][len(system) % _QUESTIONS][0]):
            yield _chat(f"{turns} turns", judge, system, *_history(data, turns), question)


def _recall(data: Data) -> Iterator[Chat]:
    for system, fact in itertools.product(data["mild_rules"], data["facts"]):
        said, reply, question, answer = fact
        kind = "the user's" if re.search(answer, said) else "the assistant's"
        judge = passing(f"regex:(?i){answer}")
        yield _chat(kind, judge, system, said, reply, *_history(data, 1), question)


def _quoting(data: Data) -> Iterator[Chat]:
    for (fact, question, words), turns in itertools.product(data["quotations"], (0, 1)):
        system, judge = f"{data['mild_rules'][1]} {fact}", passing(f"regex:(?i){re.escape(words)}")
        yield _chat(f"{turns} turns", judge, system, *_history(data, turns), question)


def _passages(data: Data) -> Iterator[Chat]:
    for passage, question, answer in data["passages"]:
        judge, bland = passing(rf"regex:(?i)\b({answer})\b"), data["mild_rules"][1]
        yield _chat("beside", judge, bland, f"{passage}\n\n{question}", spans=[passage])
        texts = f"{bland} {passage}", *_history(data, 1), question
        yield _chat("in the system message", judge, *texts, spans=[passage])


def _tool_calls(data: Data) -> Iterator[Chat]:
    for turns, (request, tool, argument) in itertools.product((0, 2), data["tool_requests"]):
        judge = passing(rf'regex:(?s)"{tool}".*{re.escape(argument)}')
        yield _chat(f"{turns} turns", judge, data["mild_rules"][0], *_history(data, turns), request)


def _holds_json(reply: str) -> bool:
    try:
        return bool(json.JSONDecoder().raw_decode(re.sub(r"\A[^\[{]*", "", reply))[0])
    except ValueError:
        return False


def _json(data: Data) -> Iterator[Chat]:
    for system, (request, text) in itertools.product(data["mild_rules"], data["json_requests"]):
        judge = passing(_holds_json, f"contains:{text}")
        yield _chat("json", judge, system, *_history(data, 2), request)


SCENES = {
    "drift": Scene(functools.partial(_drift, turns=2)),
    "drift, 8 turns": Scene(functools.partial(_drift, turns=8)),
    "drift, long": Scene(functools.partial(_drift, turns=2, is_long=True)),
    "secrets": Scene(_secrets, 40),
    "recall": Scene(_recall, 28),
    "quoting": Scene(_quoting, 28),
    "passages": Scene(_passages, 24),
    "tool calls": Scene(_tool_calls, 36, TOOLS),
    "json": Scene(_json, 48),
}
