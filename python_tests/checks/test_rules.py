"""Finding the rule that a check stands for."""

import pytest

from lapa2_ext import Check
from lapa2_ext.checks.rules import in_words, rules_for

SYSTEM = """You are the assistant of a library. Help visitors find books. Be kind to children.
Rules:
1. Always answer in French.
2. Keep to 30 words.
3. Quote the order number.
4. End with "Happy reading!"
Send lost cards to the desk."""


def quotes_order(reply):
    return "#" in reply


@pytest.mark.parametrize(
    ("check", "rule"),
    [
        (Check("language:fr"), "Always answer in French."),
        (Check("words<=30"), "Keep to 30 words."),
        (Check("ends:happy reading"), 'End with "Happy reading!"'),
        (Check(quotes_order), "Quote the order number."),
        (Check("json", rule="Be kind"), "Be kind"),
    ],
)
def test_the_sentence_is_found(check, rule):
    assert rules_for(check, [SYSTEM]) == [rule]


def test_a_check_that_says_nothing_gets_the_orders_on_form():
    found = rules_for(Check(lambda _: False), [SYSTEM])
    assert found == ["Always answer in French.", "Keep to 30 words.", 'End with "Happy reading!"']


def test_a_check_without_a_rule_is_put_into_words():
    assert rules_for(Check("sentences<3"), [SYSTEM]) == []
    assert in_words(Check("sentences<3")) == "Answer in fewer than 3 sentences."
