"""`score` gives what generation sees. attention/test_spans.py holds it against the oracle."""

import peft
import pytest
import torch
from support.models import Recorder, number_tokenizer, tiny

from lapa2_ext import Air, Constant, PrefixTuning, ShareFloor, generate, score
from lapa2_ext.control.soft import Origin, SoftPrefix

TOKENIZER, PROMPTS = number_tokenizer(), ["20", "30 31 32 33"]


def assert_equals_generation(model, prompts=PROMPTS, **settings):
    seen = Recorder()
    options = {"max_new_tokens": 6, "seed": 3, "logits_processor": [seen]}
    results = generate(model, TOKENIZER, prompts, **settings, **options)
    scores = score(model, TOKENIZER, prompts, [x.text for x in results], **settings)
    for result, found, logits in zip(results, scores, seen.scores, strict=True):
        expected = logits.log_softmax(1)[range(6), result.token_ids]
        assert found.token_ids == result.token_ids
        assert found.token_logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        assert found.logprob == pytest.approx(expected.sum().item(), abs=2e-4)


def soft_prefix():
    keys, values = torch.randn(2, 2, 2, 3, 8, generator=torch.Generator().manual_seed(0))
    return SoftPrefix("a", Origin("", {}), False, tuple(keys), tuple(values))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"prefix": "5 6 7"},
        {"prefix": ["5 6", "7"], "alpha": [1, 2], "anchor": True, "layers": [0]},
        {"method": Air("5 6", "7 8 9", 3), "schedule": ShareFloor(0.5, prefill=True)},
        {"method": PrefixTuning(soft_prefix()), "schedule": Constant(2, prefill=True)},
    ],
    ids=["plain", "default", "rows", "method", "soft"],
)
def test_it_equals_generation(settings):
    assert_equals_generation(tiny("llama"), **settings)


@pytest.mark.parametrize("adapter", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
def test_with_virtual_tokens(adapter):
    model = peft.get_peft_model(tiny("llama"), adapter(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert_equals_generation(model.eval(), PROMPTS[1:], schedule=Constant(2, prefill=True))


def test_one_pass_for_all_and_one_prompt_for_several():
    model, passes = tiny("llama"), []
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    texts = ["7 8 9", "", "7"]
    together = score(model, TOKENIZER, "20 21", texts, prefix="5")
    assert len(passes) == 1 and together[1].logprob == 0
    for text, found in zip(texts, together, strict=True):
        (alone,) = score(model, TOKENIZER, ["20 21"], [text], prefix="5")
        assert found.token_logprobs == pytest.approx(alone.token_logprobs, abs=1e-5)


@pytest.mark.parametrize(
    ("continuations", "options", "message"),
    [
        (["1", "2", "3"], {}, "3 continuations for 2 prompts"),
        ([[5], [6]], {}, "a continuation must be a text"),
        ("5 " * 200, {}, "exceed the model's window"),
        ("5", {"temperature": 2}, "takes no temperature"),
    ],
)
def test_bad_input_is_named(continuations, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        score(tiny("llama"), TOKENIZER, PROMPTS, continuations, **options)
