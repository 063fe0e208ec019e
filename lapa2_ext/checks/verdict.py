"""Whether a reply keeps its rules, by the user's own checks, and is sound."""

from collections.abc import Sequence
from typing import NamedTuple

from lapa2_ext.checks import soundness
from lapa2_ext.checks.check import Check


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
    failed = [check.name for check in checks if check.applies_to(question) and not check(reply)]
    return Verdict(failed, soundness.fault(reply, rules, question, plain, demanded))
