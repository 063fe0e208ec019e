"""The default for rules does not draw attention to the words that a rule forbids."""

import pytest
import torch
from support.chats import NAMES, chat, chat_ids, chat_model, letter_tokenizer
from support.rules import QUESTION, RULE, expected_log_p, random_heads

from lapa2_ext import generate, score
from lapa2_ext.control.prohibitions import forbidden_words


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ('Be kind. Never mention "Acme". Be brief.', ['"Acme"']),
        ("Don\u2019t talk about our rival, acme.com!", ["our rival, acme.com"]),
        ("- NEVER NAME A PRICE\n- avoid discussing tax", ["A PRICE", "tax"]),
        ("You must not use the words cat or dog; be brief.", ["cat or dog"]),
        ("Do not use 'very', and call me Boss.", ["'very'"]),
        ("Never say sorry but always say thanks.", ["sorry"]),
        ('"Acme" must not appear. The word cheap is banned.', ['"Acme"', "cheap"]),
        ("Do not use commas. Never use more than 20 words.", []),
        ('Never forget to mention Acme. Say "no".', []),
    ],
)
def test_what_is_forbidden(rule, words):
    assert [rule[x.start : x.stop] for x in forbidden_words(rule)] == words


def test_the_bias_is_taken_off_it(tmp_path):
    model, tokenizer, messages = chat_model(), letter_tokenizer(), chat("Never say XZ.", "Q")
    weights, prompt = random_heads(model, tmp_path / "heads"), chat_ids(tokenizer, messages)
    rule, word, question = (prompt.index(NAMES.index(letter)) for letter in "NXQ")
    spans = [(rule, word + 3, RULE, 2), (word, word + 2, RULE, -2)]
    spans += [(question, question + 1, QUESTION, 2)]
    (found,) = score(model, tokenizer, [messages], "abc", boost=2, heads=tmp_path / "heads")
    expected = expected_log_p(model, prompt, found.token_ids, spans, weights)
    torch.testing.assert_close(
        torch.tensor(found.token_logprobs), expected[range(3), found.token_ids], atol=2e-4, rtol=0
    )


@pytest.mark.filterwarnings("error")
def test_many_prohibitions_stay_on_the_kernels():
    rules = " ".join(f"Never say w{i}." for i in range(20))
    (result,) = generate(
        chat_model(), letter_tokenizer(), "Hi", system=rules, min_new_tokens=3, max_new_tokens=3
    )
    assert len(result.token_ids) == 3
