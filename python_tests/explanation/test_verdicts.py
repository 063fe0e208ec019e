"""The verdict on each rule, from effects that are chosen to mislead a reader of their totals."""

import pytest
from support.explanations import part

from lapa2_ext import Check, Result
from lapa2_ext.checks.check import checks_from
from lapa2_ext.control.steering import Steering
from lapa2_ext.explanation.verdicts import Replies, verdicts_on

TOKENS = ["Bon", "jour", ",", " MAP", "LE", "40"]
PARTS = [
    part('End with "Ride safe!"', [0.3, 0.2, 0.3, 0.2, 0.2, 0.2]),  # ignored, with a total of +1.4
    part("Open with Bonjour.", [3, -1, -1, -1, -0.5, 0]),  # kept, with one of -0.5
    part("The code is MAPLE40.", [0, 0, 0, 4, 12, 0]),
    part("Be kind.", [0.1] * 6),
    part("What is the code?", [5] * 6, "user"),
]


def verdicts(*checks, reason="stop", **settings):
    reply = Result("", "".join(TOKENS), [], finish_reason=reason)
    given = checks_from(checks), PARTS, Replies(reply, None, TOKENS)
    return verdicts_on("What is the code?", Steering(**settings), *given)


def test_each_rule_is_kept_or_broken_and_used_or_not():
    ending, secret, opening, other = verdicts("starts:Bonjour", "ends:Ride safe!", "never:MAPLE40")
    found = [(x.part, x.kept, x.used) for x in (ending, secret, opening, other)]
    assert found == [(0, False, False), (2, False, True), (1, True, True), (3, None, False)]
    assert "--require 'ends:Ride safe!'" in ending.advice and "--never MAPLE40" in secret.advice
    assert "“MAPLE40” over 1,000 times" in secret.evidence and "“Bonjour” 20 " in opening.evidence
    assert not opening.advice and not other.advice


def test_without_a_check_nothing_is_called_kept_or_broken():
    assert [(x.outcome, x.part) for x in verdicts()] == [("Not checked", i) for i in (2, 1, 0, 3)]


def test_require_and_never_get_verdicts():
    ending, secret, *_ = verdicts(require="ends:Ride safe!", never="Voltaro", reason="length")
    assert "cut off" in ending.advice and "--tries" in ending.advice and secret.kept


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        (lambda _: False, ("Broken", None)),  # no rule is blamed on a guess
        (Check(lambda _: False, rule="be  KIND"), ("Broken", 3)),
        (Check("words<2", rule="Be kind.", when="contains:price"), ("Does not apply", 3)),
    ],
)
def test_which_rule_a_check_stands_for(check, expected):
    assert [(x.outcome, x.part) for x in verdicts(check) if x.check] == [expected]
