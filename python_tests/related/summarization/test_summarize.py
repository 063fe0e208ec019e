import random
import warnings

import pytest
import torch
from support.models import tiny
from support.summarizers import END, WINDOW, document, tiny_summarizer

from lapa2_ext import summarize
from lapa2_ext.related.summarization import decoding

DOCUMENTS = [document(random.Random(n), n) for n in (6, 1, 3)]


def favour_the_end(model, amount):
    def shift(module, arguments, logits):
        logits[..., END] += amount

    model.lm_head.register_forward_hook(shift)


@pytest.mark.parametrize(
    ("family", "trained"), [("t5", True), ("t5", False), ("bart", True), ("led", False)]
)
@pytest.mark.parametrize(("beams", "favour"), [(1, 50), (3, 50), (3, -50)])
def test_exact_lengths_by_row(family, trained, beams, favour):
    model, tokenizer = tiny_summarizer(family, trained)
    model.generation_config.update(min_length=6, max_length=8, num_beams=2)
    favour_the_end(model, favour)
    with warnings.catch_warnings(action="error"):
        results = summarize(model, tokenizer, DOCUMENTS, length=[1, 20, 7], exact=True, beams=beams)
    assert [len(result.text.split()) for result in results] == [1, 20, 7]


def test_by_default_the_model_decides_and_a_runaway_is_reported():
    model, tokenizer = tiny_summarizer("t5")
    favour_the_end(model, 50)
    assert len(summarize(model, tokenizer, DOCUMENTS[0], length=9)[0].token_ids) == 1
    favour_the_end(model, -100)
    with pytest.warns(match="did not end"):
        results = summarize(model, tokenizer, DOCUMENTS[:2], length=[2, 9])
    assert [len(result.token_ids) for result in results] == [102, 109]


def test_an_untrained_model_warns():
    model, tokenizer = tiny_summarizer("t5", trained=False)
    favour_the_end(model, 50)
    with pytest.warns(match="the length will not hold"):
        summarize(model, tokenizer, DOCUMENTS, length=5)


@pytest.fixture
def sources(monkeypatch):
    """What the model is given. It answers with as much of the source's end as it may."""
    seen = []

    def decode(summarizer, sources, lengths, most, exact, beams):
        seen.extend(sources)
        return [source[-n:] for source, n in zip(sources, most, strict=True)]

    monkeypatch.setattr(decoding, "decode", decode)
    return seen


@pytest.mark.parametrize("strategy", ["truncate", "select", "chunk"])
@pytest.mark.parametrize("text", [document(random.Random(0), 300), "Word1 " * 999], ids=["", "run"])
def test_a_long_document_is_made_to_fit(sources, strategy, text):
    model, tokenizer = tiny_summarizer("bart")
    with warnings.catch_warnings(action="error"):
        summarize(model, tokenizer, text, length=5, exact=True, long_input=strategy)
    ids, given = tokenizer.encode(text)[1:-1], [token for source in sources for token in source]
    assert all(0 < len(source) <= WINDOW - 2 for source in sources)
    if strategy == "chunk":
        assert given[: len(ids)] == ids and len(given) < 2 * len(ids)
    else:
        assert len(sources) == 1 and len(given) > WINDOW - 6
        assert strategy == "select" or given == ids[: WINDOW - 2]


def test_select_finds_the_theme_anywhere_and_keeps_the_order(sources):
    model, tokenizer = tiny_summarizer("t5")
    asides = [f"Word{i} Word{i + 1}." for i in range(10, 58, 2)]
    theme = [f"Word1 Word2 Word3 Word{i}." for i in (4, 5, 6)]
    with pytest.warns(match="longer than the model's window of 48"):
        summarize(model, tokenizer, " ".join(asides + theme), length=5, exact=True)
    assert tokenizer.decode(sources[0]).replace(" .", ".").endswith(" ".join(theme))


def test_a_batch_that_does_not_fit_is_halved(monkeypatch):
    pair, decode = tiny_summarizer("t5"), decoding.decode
    expected = summarize(*pair, DOCUMENTS, length=[4, 5, 6], exact=True)

    def cramped(summarizer, sources, *others):
        if len(sources) > 1:
            raise torch.OutOfMemoryError
        return decode(summarizer, sources, *others)

    monkeypatch.setattr(decoding, "decode", cramped)
    with pytest.warns(match="out of memory"):
        assert summarize(*pair, DOCUMENTS, length=[4, 5, 6], exact=True) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "whole number above 0, not 0"),
        ({"length": 2.5}, "not 2.5"),
        ({"length": [5]}, "1 lengths do not fit 3 documents"),
        ({"length": 126}, "the model's limit of 125"),
        ({"long_input": "cut"}, "one of truncate, chunk, select"),
        ({"documents": [" "]}, "a document must be a text"),
        ({"model": tiny("gpt2")}, "is not a summariser"),
    ],
)
def test_bad_arguments(options, message):
    model, tokenizer = tiny_summarizer("bart")
    given = {"model": model, "tokenizer": tokenizer, "documents": DOCUMENTS, "length": 5}
    with pytest.raises(ValueError, match=message):
        summarize(**given | options)


def test_the_notes_version():
    model, tokenizer = tiny_summarizer("t5", trained=False)
    favour_the_end(model, 50)
    model.config.laam = {"format_version": 1, "prefix": "Word7 ", "window": 5, "training": {}}
    seen = []
    model.encoder.embed_tokens.register_forward_hook(lambda _, ids, __: seen.append(ids[0]))
    with warnings.catch_warnings(action="error"):
        summarize(model, tokenizer, "Word0 " * 9, length=5, long_input="truncate")
    assert tokenizer.decode(seen[0][0]) == "Word7 Word0 Word0 Word0 </s>"
    model.config.laam["format_version"] = 2
    with pytest.raises(ValueError, match="format version 2"):
        summarize(model, tokenizer, DOCUMENTS, length=5)
