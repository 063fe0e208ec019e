"""For each rule: whether the reply keeps it, whether the model used it, and what to try."""

import math
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lapa2_ext.checks.check import Check, checks_from
from lapa2_ext.checks.rules import rules_for
from lapa2_ext.checks.texts import folded
from lapa2_ext.checks.verdict import verdict
from lapa2_ext.control.messages import Messages, last_question, systems_of
from lapa2_ext.control.steering import Steering
from lapa2_ext.engine.result import Result
from lapa2_ext.evaluation.printing import excerpt
from lapa2_ext.explanation.parts import RULE_ROLES
from lapa2_ext.explanation.prompt_part import PromptPart

# A part counts as used if it makes some token so many times likelier. The sum over the reply would
# not do: an ignored rule nudges every token a little, and a kept one may decide only the first.
USED_FACTOR = 10
_LARGEST_FACTOR = 1000  # that is worth printing


@dataclass(frozen=True)
class RuleVerdict:
    rule: str | None  # None for a check that stands for no text in the prompt
    part: int | None  # the rule's number among the explanation's parts
    check: str | None
    kept: bool | None  # None without a check, or if its `when` does not hold
    kept_without_steering: bool | None  # also None if the reply was given
    used: bool | None  # None without a part
    evidence: str  # what the effects show, in a sentence or two
    advice: str  # empty if there is nothing to mend

    @property
    def outcome(self) -> str:
        if self.kept is None:
            return "Not checked" if self.check is None else "Does not apply"
        return "Kept" if self.kept else "Broken"

    @property
    def finding(self) -> str:
        """What the check says."""
        if self.check is None:
            return ""
        if self.kept is None:
            return f"The check \u201c{self.check}\u201d is not for this question."
        text = f"The check \u201c{self.check}\u201d {'holds' if self.kept else 'fails'}"
        if self.kept_without_steering is None:
            return f"{text}."
        if self.kept_without_steering == self.kept:
            return f"{text}, as it does without steering."
        return f"{text}. Without steering it {'fails' if self.kept else 'holds'}."


class Replies(NamedTuple):
    steered: Result
    plain: Result | None  # None if the reply was given
    tokens: list[str]  # the text of each of the steered one's


def verdicts_on(
    prompt: str | Messages,
    steering: Steering,
    checks: Sequence[Check],
    parts: Sequence[PromptPart],
    replies: Replies,
) -> list[RuleVerdict]:
    """The broken rules come first, then the kept ones, and last those without a check."""
    rules = {i: part for i, part in enumerate(parts) if part.role in RULE_ROLES}
    banned = [f"never:{text}" for text in steering.never]
    found, checked = [], set[int]()
    for check in checks_from([*checks, *steering.require, *banned]):
        own = _parts_of(check, parts if check.rule else [*rules.values()])
        part = max(own, key=lambda x: max(x.effects), default=None)
        number = None if part is None else parts.index(part)
        kept = plain = None
        if check.applies_to(last_question(prompt)):
            kept = check(replies.steered.answer)
            plain = check(replies.plain.answer) if replies.plain else None
        used = _is_used(part) if part else None
        evidence = _evidence(part, replies.tokens, kept)
        advice = " ".join(_advice(check, used, steering, replies.steered)) if kept is False else ""
        text = check.rule or (part.text.strip() if part else None)
        found.append(RuleVerdict(text, number, check.name, kept, plain, used, evidence, advice))
        checked.update(map(parts.index, own))
    for i in sorted(rules.keys() - checked, key=lambda i: -max(parts[i].effects)):
        used, evidence = _is_used(parts[i]), _evidence(parts[i], replies.tokens, None)
        found.append(RuleVerdict(parts[i].text.strip(), i, None, None, None, used, evidence, ""))
    return sorted(found, key=lambda x: (x.kept is None, bool(x.kept)))


def fault_of(
    prompt: str | Messages, steering: Steering, checks: Sequence[Check], replies: Replies
) -> str | None:
    """Why a chat's reply is not sound, as `compare` and `require` would say."""
    if not steering.is_chat(prompt):
        return None
    rules, plain = systems_of(prompt) or steering.texts(), replies.plain or replies.steered
    asked = [*checks, *steering.require], rules, last_question(prompt), plain.answer
    return verdict(replies.steered.answer, *asked).fault


def _parts_of(check: Check, parts: Sequence[PromptPart]) -> list[PromptPart]:
    """Those that hold its rule or lie in it. A guess would blame a rule that may be innocent."""
    rules = [*map(_plainly, rules_for(check, [x.text for x in parts], guesses=False))]
    texts = [(x, _plainly(x.text)) for x in parts]
    holding = [x for x, text in texts if any(rule in text for rule in rules)]
    inside = [x for x, text in texts if x.role in RULE_ROLES and any(text in y for y in rules)]
    return holding[:1] or inside


def _plainly(text: str) -> str:
    return " ".join(folded(text).split())


def _is_used(part: PromptPart) -> bool:
    return max(part.effects) >= math.log(USED_FACTOR)


def _evidence(part: PromptPart | None, tokens: Sequence[str], kept: bool | None) -> str:
    if part is None:
        return (
            "It matches no sentence of the prompt. To see whether its rule was used, write it in a "
            "settings file as { test = ..., rule = ... } (in Python, Check(test, rule=...))."
        )
    if not _is_used(part):
        text = f"This text made no token {USED_FACTOR} times likelier, so "
        if kept:
            return text + "it either was not needed, or only made the reply stop."
        if kept is None:
            return text + "it had little say in the reply's words."
        return text + "the model all but ignored it."
    most = max(part.effects)
    word = _word_at(tokens, part.effects.index(most))
    return (
        f"The model used this text, which made \u201c{word}\u201d {factor_of(most)} times likelier."
    )


def factor_of(effect: float) -> str:
    """How many times likelier a part makes a token."""
    if effect > math.log(_LARGEST_FACTOR):
        return f"over {_LARGEST_FACTOR:,}"
    return f"{(factor := math.exp(effect)):.{int(factor < 9.95)}f}"


def _word_at(tokens: Sequence[str], token: int) -> str:
    """The token with the rest of its word. A token that is white space gets the next word."""
    while token and not tokens[token]:  # a character of several tokens counts for the first
        token -= 1
    before, own, after = "".join(tokens[:token]), tokens[token], "".join(tokens[token + 1 :])
    if not own.strip():
        return excerpt("".join(after.split()[:1])[:20]) or "the last line break"
    start = re.findall(r"\w{0,12}\Z", before)[0] if own[0].isalnum() else ""
    return excerpt(start + own + (re.findall(r"\w{0,12}", after)[0] if own[-1].isalnum() else ""))


def _advice(check: Check, used: bool | None, steering: Steering, reply: Result) -> Iterator[str]:
    _, kind, argument, _ = check.parsed
    if reply.finish_reason == "length" and kind in ("ends", "json", "contains"):
        yield "The reply was cut off, so first raise --max-new-tokens."
    if kind == "never":
        yield f"Ban the text with {shlex.join(['--never', argument])} (in Python, never=)."
        if used:
            yield "The model may have copied it from here, so keep a secret out of the prompt."
        return
    if any(check.test == x.test for x in steering.require):
        yield "It is already required, so raise --tries, or give a --fallback."
    elif isinstance(check.test, str):
        flag = shlex.join(["--require", check.test])
        yield f"Have it mended or tried again with {flag} (in Python, require=)."
    else:
        yield "Have it tried again by giving the function as require=."
    if used is False:
        yield "Two turns that keep the rule, given as --examples, may also help."
