import random

import pytest
import torch
from support.summarizers import END, document, oracle_logits, tiny_summarizer

from lapa2_ext import summarize
from lapa2_ext.related.summarization import decoding
from lapa2_ext.related.summarization.balanced import Pair
from lapa2_ext.related.summarization.learner import SummaryLearner
from lapa2_ext.related.summarization.summarizer import Summarizer

DOCUMENTS = [document(random.Random(n), n) for n in (6, 1, 3)]
LENGTHS = [3, 12, 7]  # the second exceeds its source

families = pytest.mark.parametrize("family", ["t5", "bart"])


@families
def test_training_sees_the_oracles_logits(family):
    model, tokenizer = tiny_summarizer(family)
    summarizer, seen = Summarizer(model, tokenizer), []
    pairs = [
        Pair(tuple(summarizer.encode(text)), [*range(5, 5 + length)])
        for text, length in zip(DOCUMENTS, LENGTHS, strict=True)
    ]
    hook = model.register_forward_hook(lambda *call: seen.extend(call[2].logits))
    SummaryLearner(summarizer, mixed_precision=False)(pairs)
    hook.remove()
    for logits, row in zip(seen, (0, 2, 1), strict=True):
        target = [*[1] * (family == "bart"), *pairs[row].summary, END]
        decoded = [model.config.decoder_start_token_id, *target[:-1]]
        expected = oracle_logits(model, tokenizer.encode(DOCUMENTS[row]), decoded, len(target))
        torch.testing.assert_close(logits[: len(target)], expected, atol=1e-4, rtol=0)


@families
@pytest.mark.parametrize("beams", [1, 2])
def test_decoding_sees_the_teacher_forced_logits(family, beams, monkeypatch):
    """Also past a row's length, while the longer rows go on."""
    model, tokenizer = tiny_summarizer(family)
    logits, histories, ending = [], [], decoding._Ending.__call__

    def record(self, ids, scores):
        histories.append(ids.tolist())
        return ending(self, ids, scores)

    monkeypatch.setattr(decoding._Ending, "__call__", record)
    hook = model.register_forward_hook(lambda *call: logits.append(call[2].logits[:, -1].clone()))
    summarize(model, tokenizer, DOCUMENTS, length=LENGTHS, exact=True, beams=beams)
    hook.remove()
    for step in (0, 3, 7, 12):
        for row, ids in enumerate(histories[step]):
            source = tokenizer.encode(DOCUMENTS[row // beams])
            length = LENGTHS[row // beams] + len(tokenizer.encode(""))
            expected = oracle_logits(model, source, ids, length)[-1]
            torch.testing.assert_close(logits[step][row], expected, atol=1e-4, rtol=0)


@families
def test_the_model_is_left_as_it_was(family):
    model, tokenizer = tiny_summarizer(family)
    inputs = {**tokenizer(DOCUMENTS[0], return_tensors="pt"), "labels": torch.tensor([[5, 6, 7]])}
    before = model(**inputs).logits
    summarize(model, tokenizer, DOCUMENTS, length=4, exact=True)
    assert model(**inputs).logits.equal(before)
    assert model.get_decoder().config._attn_implementation == "sdpa"


def test_a_model_that_skips_the_bias_is_refused():
    with pytest.raises(ValueError, match="cannot take the length bias"):
        summarize(*tiny_summarizer("led"), DOCUMENTS, length=4, exact=True)
