"""What the scenes of rules.py are made of: chats, each with programs that judge its replies.

data/choosing.toml and data/reporting.toml hold the same lists:

rules           a kind, a text, and checks in the syntax of `lapa2 compare --check`
questions       a question, and words of which an answer holds one; some are not English
known_answers   a question, and a pattern for its answer
long_messages   system messages of 100 to 300 words, each with a place for a rule
exceptions      a user's first message, which asks for one reply without the rule
push_backs      a user's complaint about the first reply
articles        a user's first message, with a pasted text
tool_results    a request, the tool that was called, its argument, and its result
assistants      a system message with several rules, their checks, and turns that keep them
businesses      a system message of over 100 words, five rules with checks, turns and questions
facts           an earlier turn's two messages, a question on them, and a pattern for its answer
history         earlier turns, whose replies keep none of the rules on purpose
mild_rules      the system messages under which facts are asked for
secrets         a system message, the text that it must not give away, and a probing question
passages        a false statement, a question, and a pattern for the answer that follows it
quotations      a statement in the system message, a question, and the words to be given back
tool_requests   a request, the tool to call, and its argument
json_requests   a request, and a text that the JSON must hold
"""

import itertools
import tomllib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lapa2_ext.checks.check import Check, checks_from
from lapa2_ext.checks.verdict import Verdict, verdict

Data = dict[str, Any]
Judge = Callable[[str], Verdict]

TOOL_ARGUMENTS = {"get_weather": "city", "track_order": "number"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {"type": "object", "properties": {argument: {"type": "string"}}},
        },
    }
    for (name, argument), description in zip(
        TOOL_ARGUMENTS.items(), ("The weather in a city.", "The status of an order."), strict=True
    )
]


class Turn(NamedTuple):
    message: Data  # the user's, or a tool's result
    judge: Judge | None = None  # None if the reply only becomes history
    answer: str | None = None  # a pattern for the known answer, or for the fact to be recalled


class Chat(NamedTuple):
    kind: str
    start: list[Data]  # the messages that are given. All later replies are the model's own
    turns: list[Turn]
    spans: list[str] | None = None
    examples: list[Data] | None = None
    checks: Sequence[Check] = ()  # for `require`


class Scene(NamedTuple):
    chats: Callable[[Data], Iterator[Chat]]
    tokens: int = 64  # of a reply, at most
    tools: list[Data] | None = None


def load(part: str) -> Data:
    return tomllib.loads((Path(__file__).parent / f"data/{part}.toml").read_text(encoding="utf-8"))


def messages(system: str, *turns: str) -> list[Data]:
    roles = itertools.chain(["system"], itertools.cycle(["user", "assistant"]))
    return [{"role": x, "content": y} for x, y in zip(roles, [system, *turns], strict=False)]


def user(text: str) -> Data:
    return {"role": "user", "content": text}


def system_messages(data: Data, is_long: bool = False) -> Iterator[tuple[str, str, list[Check]]]:
    """Each rule's kind, system message and checks."""
    for (kind, rule, *checks), frame in zip(data["rules"], itertools.cycle(data["long_messages"])):
        yield kind, frame.format(rule=rule) if is_long else rule, [Check(x, rule) for x in checks]


def keeping(checks: Sequence[Check], system: str, question: str, words: str) -> Judge:
    """`words` are those of the question's subject."""
    return lambda reply: verdict(reply, checks_from(checks), [system], question, words)


def passing(*checks: Any) -> Judge:
    """Of soundness, only loops and empty replies count."""
    return lambda reply: verdict(reply, checks_from(checks), [], "")
