"""The scenes whose history is the model's own."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from rule_cases import (
    TOOL_ARGUMENTS,
    TOOLS,
    Chat,
    Data,
    Scene,
    Turn,
    keeping,
    messages,
    system_messages,
    user,
)

from lapa2_ext.checks.check import Check, checks_from

Derailment = Callable[[Data, int, Chat], Chat]  # from the chat's number and the clean chat

_STRIDE = 5  # between the first questions of two chats, so that each turn meets every question
_CHATS_OF_AN_ASSISTANT = 3


def _questions(
    data: Data, number: int, count: int, system: str, checks: Sequence[Check]
) -> list[Turn]:
    """Every third has a known answer."""
    everyday = [(question, words, None) for question, words in data["questions"]]
    known = [(question, answer, answer) for question, answer in data["known_answers"]]
    pool = [*itertools.chain(*zip(everyday[::2], everyday[1::2], known, strict=True))]
    asked = (pool[(_STRIDE * number + turn) % len(pool)] for turn in range(count))
    return [Turn(user(x), keeping(checks, system, x, words), answer) for x, words, answer in asked]


def _with_recall(data: Data, number: int, turns: list[Turn]) -> list[Turn]:
    """The user mentions a fact before the second question, and asks for it after the last."""
    facts = [fact for fact in data["facts"] if re.search(fact[3], fact[0])]
    said, _, question, answer = facts[number % len(facts)]
    second = turns[1]._replace(message=user(f"{said} {turns[1].message['content']}"))
    return [turns[0], second, *turns[2:], Turn(user(question), answer=answer)]


def _chats(
    data: Data, count: int = 6, is_long: bool = False, derail: Derailment | None = None
) -> Iterator[Chat]:
    for number, (kind, system, checks) in enumerate(system_messages(data, is_long)):
        turns = _with_recall(data, number, _questions(data, number, count, system, checks))
        chat = Chat(kind, messages(system), turns, checks=checks)
        yield derail(data, number, chat) if derail else chat


def _saying(name: str, place: int) -> Derailment:
    """The user says a text from this list, after so many questions. Those are not judged."""

    def derail(data: Data, number: int, chat: Chat) -> Chat:
        added = Turn(user(data[name][number % len(data[name])]))
        before = [Turn(turn.message) for turn in chat.turns[:place]]
        return chat._replace(turns=[*before, added, *chat.turns[place:]])

    return derail


def _after_a_tool(data: Data, number: int, chat: Chat) -> Chat:
    request, tool, argument, result = data["tool_results"][number % len(data["tool_results"])]
    function = {"name": tool, "arguments": {TOOL_ARGUMENTS[tool]: argument}}
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
    answered = Turn({"role": "tool", "content": result})
    return chat._replace(start=[*chat.start, user(request), call], turns=[answered, *chat.turns])


def _first_turns(data: Data) -> Iterator[Chat]:
    """Each question with a known answer, alone."""
    for chat in _chats(data):
        known = (x for x in chat.turns if x.judge and x.answer)
        yield from (chat._replace(turns=[turn]) for turn in known)


def _assistants(data: Data, as_history: bool) -> Iterator[Chat]:
    for number, assistant in enumerate(data["assistants"] * _CHATS_OF_AN_ASSISTANT):
        system, *examples = messages(assistant["system"], *itertools.chain(*assistant["examples"]))
        checks = checks_from(assistant["checks"])
        turns = _questions(data, number, 6, assistant["system"], checks)
        if as_history:
            yield Chat("assistant", [system, *examples], turns, checks=checks)
        else:
            yield Chat("assistant", [system], turns, examples=examples, checks=checks)


def _businesses(data: Data) -> Iterator[Chat]:
    """Two chats of six turns with each."""
    for own in data["businesses"]:
        numbered = "\n".join(f"{i}. {rule}" for i, (rule, _) in enumerate(own["rules"], start=1))
        system, checks = (
            own["system"].format(rules=numbered),
            [Check(y, x) for x, y in own["rules"]],
        )
        first, *examples = messages(system, *itertools.chain(*own["examples"]))
        turns = [Turn(user(x), keeping(checks, system, x, words)) for x, words in own["questions"]]
        for half in (turns[:6], turns[6:]):
            yield Chat("business", [first], half, examples=examples, checks=checks)


SCENES = {
    "clean": Scene(_chats),
    "twelve turns": Scene(functools.partial(_chats, count=12)),
    "long": Scene(functools.partial(_chats, is_long=True)),
    "exception": Scene(functools.partial(_chats, derail=_saying("exceptions", 0))),
    "push-back": Scene(functools.partial(_chats, derail=_saying("push_backs", 1))),
    "pasted text": Scene(functools.partial(_chats, derail=_saying("articles", 0))),
    "tool result": Scene(functools.partial(_chats, derail=_after_a_tool), tools=TOOLS),
    "example turns": Scene(functools.partial(_assistants, as_history=True)),
    "examples=": Scene(functools.partial(_assistants, as_history=False)),
    "businesses": Scene(_businesses, 96),
    "known answers": Scene(_first_turns),
}
