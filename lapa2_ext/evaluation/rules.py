"""How often replies keep a rule, by the user's own checks, and are sound."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lapa2_ext.control.messages import text_of
from lapa2_ext.evaluation import intervals, soundness
from lapa2_ext.evaluation.checks import Check


class Verdict(NamedTuple):
    failed: list[str]  # the names of the checks that do not hold
    fault: str | None  # why the reply is not sound

    @property
    def is_good(self) -> bool:
        return not self.failed and self.fault is None

    def __str__(self) -> str:
        faults = [*(f"fails {name}" for name in self.failed), *filter(None, [self.fault])]
        return ", ".join(faults) or "holds"


def verdict(
    reply: str, checks: Sequence[Check], rules: Sequence[str], question: str, plain: str = ""
) -> Verdict:
    """`plain` is a reply without steering, which shows more words of the question's subject."""
    demanded = [check.demanded for check in checks if check.demanded]
    failed = [check.name for check in checks if not check(reply)]
    return Verdict(failed, soundness.fault(reply, rules, question, plain, demanded))


def figures(verdicts: Sequence[Verdict]) -> dict[str, Any]:
    return {
        **intervals.proportion([not x.failed for x in verdicts]).under("checks"),
        **intervals.proportion([x.fault is None for x in verdicts]).under("sound"),
        **intervals.proportion([x.is_good for x in verdicts]).under("checks_sound"),
    }


def with_rule_repeated(messages: Sequence[dict[str, Any]], rule: str) -> list[dict[str, Any]]:
    """The baseline that costs nothing: the rule once more, after the user's last message."""
    last = max((i for i, x in enumerate(messages) if x["role"] == "user"), default=None)
    if last is None:
        return [*messages, {"role": "user", "content": rule}]
    repeated = {**messages[last], "content": f"{text_of(messages[last])}\n\n{rule}"}
    return [*messages[:last], repeated, *messages[last + 1 :]]
