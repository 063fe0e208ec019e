import pytest
import torch

from lapa2_ext import LengthAware, generate, steer
from lapa2_ext.hf.echo import EchoGuard


def banned(tokenizer, prefixes, text):
    guard = EchoGuard(tokenizer, [[tokenizer.encode(prefix) for prefix in prefixes], []])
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
