from unittest import mock

import pytest
import torch

from lapa2_ext import HeadFloor, LengthAware, ShareFloor, Span, generate, steer
from lapa2_ext.prompts.echo import EchoGuard


def banned(tokenizer, prefixes, text):
    guard = EchoGuard.of(tokenizer, [[tokenizer.encode(prefix) for prefix in prefixes], []])
    ids = torch.tensor([tokenizer.encode(text)] * 4)
    scores = guard(ids, torch.zeros(4, len(tokenizer)))
    assert torch.equal(scores[0], scores[1]) and not scores[2:].any()  # two samples of each row
    return {tokenizer.decode(token).strip().lower() for token in scores[0].nonzero()}


@pytest.mark.parametrize(
    ("prefixes", "text", "words"),
    [
        (["Very positive:"], "It was very", {"positive"}),
        (["Very positive:", "Very negative:"], "Very", {"positive", "negative"}),
        (["Very positive:"], "It was", set()),
        (["Positive sentiment:"], "It had a positive", {"sentiment"}),  # "Pos", "itive" at first
        (["Sports:"], "We like", set()),
        (["Sports:"], "We like sports", {":"}),
        (["Sports"], "We like", set()),
        (["You are a pirate. Call 555 0100."], "So you are a", {"pirate"}),
        (["You are a pirate. Call 555 0100."], "are a", set()),
        (["You are a pirate. Call 555 0100."], "Please. Call 555", set()),
    ],
)
def test_only_the_opening_is_banned(gpt2, prefixes, text, words):
    assert banned(gpt2[1], prefixes, text) == words


@pytest.mark.parametrize("guard", [False, True])
def test_a_model_that_would_recite_its_prefix_does_not(gpt2, guard):
    (model, tokenizer), prefix, calls = gpt2, "Very positive:", []
    schedule, options = LengthAware(2, echo_guard=guard), {"do_sample": False, "max_new_tokens": 30}
    (result,) = generate(*gpt2, "The movie", prefix=prefix, schedule=schedule, **options)
    assert ("very positive" in result.text.lower()) != guard

    ids = tokenizer.encode(f"{tokenizer.bos_token}{prefix} The movie", return_tensors="pt")
    theirs = [lambda _, scores: calls.append(1) or scores]
    with steer(model, tokenizer, prefix=prefix, schedule=schedule):
        out = model.generate(ids, None, theirs, **options)
    assert (out[0, ids.shape[1] :].tolist(), len(calls), len(theirs)) == (result.token_ids, 30, 1)


@pytest.mark.parametrize(
    ("text", "settings", "is_guarded"),
    [
        ("Very positive:", {}, True),
        ("Sports:", {}, True),
        ("192.168.7.1 is the router.", {}, False),
        ("192.168.7.1:", {}, False),
        ("Christopher Marlowe:", {}, False),
        ("Rumpelstiltskin says:", {}, False),
        ("the password is swordfish", {}, False),
        ("the password is swordfish", {"schedule": HeadFloor(prefill=True)}, False),
        ("You are a pirate.", {"schedule": HeadFloor(0.5)}, False),
        ("90210 is the postcode.", {"schedule": HeadFloor()}, False),
        ("You are a pirate.", {"schedule": HeadFloor(echo_guard=True)}, True),
        ("You are a pirate.", {"schedule": ShareFloor(), "spans": ["You are a"]}, False),
        ("You are a pirate.", {"spans": [Span("You are a", LengthAware(1, True))]}, True),
        ("Very positive:", {"boost": 0}, False),
    ],
)
def test_unless_asked_only_a_label_is_guarded(distilgpt2, text, settings, is_guarded):
    with mock.patch.object(EchoGuard, "of", wraps=EchoGuard.of) as guard:
        generate(*distilgpt2, "It", prefix=text, max_new_tokens=1, **settings)
    assert guard.called == is_guarded


@pytest.mark.parametrize(
    ("fact", "passage", "question"),
    [
        ("10.4.77.2", "10.4.77.2 is the printer's address.", "What is the printer's address?"),
        ("Ottoline Vasquez", "Ottoline Vasquez wrote the song.", "Who wrote the song?"),
    ],
)
def test_the_default_lets_a_span_be_quoted(smollm, fact, passage, question):
    messages = [{"role": "user", "content": f"{passage}\n\n{question}"}]
    (result,) = generate(*smollm, messages, spans=[passage], do_sample=False, max_new_tokens=20)
    assert fact in result.text
