"""Training examples: chats whose reply is the model's plain answer, rewritten to keep a rule."""

import json
import random
import re
import string
import tomllib
from collections.abc import Callable, Mapping
from importlib import resources
from typing import Any, NamedTuple

MATERIAL: dict[str, Any] = tomllib.loads(
    resources.files(__package__).joinpath("examples.toml").read_text(encoding="utf-8")
)
# Rules are applied in this order, and those that decide where the reply stops are so marked.
_PARTS = {"length": True, "middle": False, "start": False, "end": True, "letters": False}
_PARTS["shape"] = True
_EARLIER_TURNS = (0, 0, 1, 2)
_SUBSTITUTES = {"the": "this", "a": "one", "is": "remains", "can": "may", "that": "which"}
_SUBSTITUTES |= {"or": "and", "are": "remain", "in": "within", "your": "the", "it": "this"}


class Example(NamedTuple):
    messages: list[dict[str, str]]  # the system message is the span
    reply: str
    plain: str  # the reply before any rule was applied
    ends: bool  # the reply's end is taught too


def plain_chat(question: str) -> list[dict[str, str]]:
    return [
        {"role": "system", "content": MATERIAL["bland"][0]},
        {"role": "user", "content": question},
    ]


def _sentences(text: str) -> list[str]:
    return re.split(r"(?<=[^\d\s][.!?])\s+", text)


def opening_of(text: str) -> str:
    """The whole sentences of the first paragraph, two at most. If there is none, its words."""
    paragraph = text.strip().partition("\n")[0]
    whole = [x for x in _sentences(paragraph) if x.endswith((".", "!", "?"))]
    return " ".join(whole[:2]) or paragraph.rstrip(" ,:;") + "."


def _forms(answer: str) -> dict[str, Any]:
    """What a rule's wording and reply can be made of."""
    first, *rest = sentences = _sentences(answer)
    word = max(re.findall(r"\w+", first) or [first], key=len)
    before, _, after = answer.partition(word) if word else ("", "", answer)
    common = next((x for x in answer.split() if x in _SUBSTITUTES), "the")
    points = sentences if rest else [first, "That is the main point."]
    return {
        **dict.fromkeys(("answer", "whole"), answer),
        **dict.fromkeys(("first", "shortest"), first),
        "rest": " ".join(rest),
        "continued": answer if re.match(r"I\b", answer) else answer[:1].lower() + answer[1:],
        "limit": len(first.split()) // 5 * 5 + 5,
        **{"before": before, "word": word, "after": after, "topic": word.title()},
        **{"upper": answer.upper(), "lower": answer.lower(), "quoted": json.dumps(answer)},
        "commaless": answer.replace(",", ""),
        "exclaimed": re.sub(r"\.(?=\s|$)", "!", answer),
        "common": common,
        "avoided": re.sub(rf"\b{common}\b", _SUBSTITUTES[common], answer),
        "bulleted": "\n".join(f"- {point}" for point in points),
        "numbered": "\n".join(f"{n}. {point}" for n, point in enumerate(points, 1)),
    }


class Teacher:
    """Draws examples. `answers` has the model's plain answer to each question."""

    def __init__(self, answers: Mapping[str, str], seed: int) -> None:
        self.answers, self.random = answers, random.Random(seed)

    def groups(self, count: int) -> list[list[Example]]:
        """Each of examples of like length."""
        drawn = [self.example(turns) for _ in range(count) for turns in _EARLIER_TURNS]
        drawn.sort(key=lambda x: len(x.reply) + len(str(x.messages)))
        return [
            drawn[i : i + len(_EARLIER_TURNS)] for i in range(0, len(drawn), len(_EARLIER_TURNS))
        ]

    def example(self, earlier_turns: int) -> Example:
        kinds: dict[Callable[[], Example], int] = {
            self._ruled: 80,
            self._translated: 5,
            self._bland: 10,
            self._quoted: 5,
        }
        if earlier_turns and self.random.random() < 0.12:
            return self._recalled(earlier_turns)
        example = self.random.choices([*kinds], [*kinds.values()])[0]()
        example.messages[1:1] = self._turns(earlier_turns)
        return example

    def _question(self) -> tuple[str, str]:
        """With the opening of its answer."""
        question = self.random.choice([*self.answers])
        return question, opening_of(self.answers[question])

    def _turns(self, count: int) -> list[dict[str, str]]:
        """In which the assistant keeps no rule."""
        pairs = (self._question() for _ in range(count))
        return [x for asked, said in pairs for x in _turn(asked, _sentences(said)[0])]

    def _chat(self, rules: list[str], question: str) -> list[dict[str, str]]:
        others = self.random.sample(MATERIAL["bland"], self.random.choice([0, 0, 0, 1, 1, 2, 5]))
        sentences = self.random.sample(rules + others, len(rules + others))
        system = self.random.choice([" ", " ", "\n"]).join(sentences)
        return [{"role": "system", "content": system}, {"role": "user", "content": question}]

    def _ruled(self) -> Example:
        rules, count = MATERIAL["rules"], self.random.choice([1, 1, 1, 1, 2])
        drawn = self.random.choices(rules, [rule.get("times", 1) for rule in rules], k=count)
        by_part = {rule["part"]: rule for rule in drawn}
        question, plain = self._question()
        ends = any(_PARTS[part] for part in by_part)
        if not ends and self.random.random() < 0.5:
            plain = self.answers[question]
        reply, wordings = plain, []
        for rule in (by_part[part] for part in _PARTS if part in by_part):
            fields = _forms(reply) | {"x": self.random.choice(rule.get("values", [None]))}
            wordings.append(self.random.choice(rule["wordings"]).format(**fields))
            reply = rule["reply"].format(**fields).strip()
        return Example(self._chat(wordings, question), reply, plain, ends)

    def _translated(self) -> Example:
        question, *answers = self.random.choice(MATERIAL["translated"])
        language, reply = self.random.choice([*zip(MATERIAL["languages"], answers, strict=True)])
        rule = self.random.choice(MATERIAL["language_wordings"]).format(x=language)
        return Example(self._chat([rule], question), reply, "", False)

    def _bland(self) -> Example:
        question, plain = self.random.choice([*self.answers.items()])
        chat = self._chat([self.random.choice(MATERIAL["bland"])], question)
        return Example(chat, plain, plain, False)

    def _fact(self) -> list[str]:
        code = "".join(self.random.choices(string.ascii_uppercase, k=2))
        code += f"-{self.random.randrange(100, 10_000)}"
        return [text.format(x=code) for text in self.random.choice(MATERIAL["facts"])]

    def _quoted(self) -> Example:
        statement, question, reply = self._fact()
        return Example(self._chat([statement], question), reply, "", True)

    def _recalled(self, earlier_turns: int) -> Example:
        statement, question, reply = self._fact()
        system, asked = self._chat([self.random.choice(MATERIAL["bland"])], question)
        told = self.random.choice([(statement, "Noted."), ("Is there any news?", statement)])
        chat = [system, *_turn(*told), *self._turns(earlier_turns - 1), asked]
        return Example(chat, reply, "", False)


def _turn(asked: str, said: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]
