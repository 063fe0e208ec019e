"""`steer` against the oracle: every family in every way of decoding."""

import pytest
import torch
from support.models import (
    FAMILIES,
    assert_matches_oracle,
    left_padded,
    oracle,
    oracle_logits,
    run,
    tiny,
)
from support.spans import at

from lapa2_ext import steer

pytestmark = pytest.mark.filterwarnings("ignore:from token .* outside the sliding window")

PROMPTS = [[1, 11, 12, 13, 14, 15, 16], [1, 21, 22, 23]]
SPANS, ALPHAS = [(2, 5), (1, 3)], [1.5, 0.7]
BOOSTS = [[(*span, alpha)] for span, alpha in zip(SPANS, ALPHAS, strict=True)]

MODES = {
    "dynamic cache": {},
    "static cache": {"cache_implementation": "static"},
    "no cache": {"use_cache": False},
    **{f"chunks of {size}": {"prefill_chunk_size": size} for size in (1, 3, 6)},
}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request):
    return tiny(request.param)


@pytest.mark.parametrize("mode", MODES)
def test_a_padded_batch_with_its_own_values_in_each_row(model, mode):
    with steer(model, spans=at(*SPANS), alpha=ALPHAS):
        out = run(model, left_padded(PROMPTS), steps=14, **MODES[mode])
    assert_matches_oracle(model, out, PROMPTS, BOOSTS)


@pytest.mark.parametrize("mode", MODES)
def test_one_prompt_with_no_mask(model, mode):
    with steer(model, spans=at(SPANS[0]), alpha=ALPHAS[0]):
        out = run(model, {"inputs": torch.tensor(PROMPTS[:1])}, steps=14, **MODES[mode])
    assert_matches_oracle(model, out, PROMPTS[:1], BOOSTS)


def test_the_oracle_tells_biased_from_unbiased(model):
    biased, plain = (oracle_logits(model, PROMPTS[0], [5, 6, 7], b) for b in (BOOSTS[0], []))
    assert torch.equal(biased[0], plain[0])  # the first new token is unbiased
    assert (biased - plain).abs().max() > 0.02


def test_alpha_0_gives_the_stock_logits(model):
    stock = run(model, left_padded(PROMPTS)) if model.config.model_type != "gemma2" else None
    with steer(model, spans=at((1, 3)), alpha=0):
        out = run(model, left_padded(PROMPTS))
    assert_matches_oracle(model, out, PROMPTS, [[], []])
    if stock:  # stock SDPA cannot apply gemma2's softcap
        torch.testing.assert_close(out.logits, stock.logits, atol=1e-5, rtol=0)


def test_several_samples_of_a_padded_batch(model):
    with steer(model, spans=at(*SPANS), alpha=ALPHAS):
        out = run(model, left_padded(PROMPTS), do_sample=True, num_return_sequences=2)
    rows = (0, 0, 1, 1)
    assert_matches_oracle(model, out, [PROMPTS[i] for i in rows], [BOOSTS[i] for i in rows])


def test_beams(model):
    options = {
        "num_beams": 3,
        "num_return_sequences": 3,
        "length_penalty": 0,
        "output_scores": True,
    }
    with steer(model, spans=at(*SPANS), alpha=ALPHAS):
        out = run(model, left_padded(PROMPTS), **options)
    for beam, score in enumerate(out.sequences_scores):
        new = out.sequences[beam, -10:].tolist()
        logits = oracle_logits(model, PROMPTS[beam // 3], new, BOOSTS[beam // 3])
        torch.testing.assert_close(
            score, logits.log_softmax(-1)[range(10), new].sum(), atol=2e-4, rtol=0
        )


@pytest.mark.parametrize("draft", ["another model", "a good model", "prompt lookup"])
def test_assisted_decoding(model, draft):
    prompt = [1, 11, 12, 13, 11, 12, 13, 11]
    options = {"prompt_lookup_num_tokens": 3}
    if draft != "prompt lookup":
        family = "llama" if draft == "another model" else model.config.model_type
        # transformers 5.17 cannot run a draft model whose window slides.
        assistant = tiny(family, seed=int(draft == "another model"), sliding_window=128)
        assistant.set_attn_implementation("eager")
        assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
        options = {"assistant_model": assistant}
    with steer(model, spans=at((1, 4)), alpha=0.8):
        out = run(model, left_padded([prompt]), steps=16, **options)
    assert_matches_oracle(model, out, [prompt], [[(1, 4, 0.8)]])


def test_anchor_and_a_choice_of_layers(model):
    with steer(model, spans=at(*SPANS), alpha=ALPHAS, anchor=[True, False], layers=[-1]):
        out = run(model, left_padded(PROMPTS))
    assert_matches_oracle(model, out, PROMPTS, [[*BOOSTS[0], (5, 7, 1.5)], BOOSTS[1]], layers=[1])


def test_output_attentions_are_the_biased_weights(model):
    with steer(model, spans=at(SPANS[0]), alpha=ALPHAS[0]):
        out = run(model, left_padded(PROMPTS[:1]), steps=4, output_attentions=True)
    tokens = out.sequences[0, :-1].tolist()
    expected = oracle(model, tokens, len(PROMPTS[0]), BOOSTS[0], output_attentions=True).attentions
    assert len(out.attentions[0]) == len(expected) == 2
    for layer, weights in enumerate(expected):
        torch.testing.assert_close(out.attentions[0][layer], weights[:, :, :7, :7])
        torch.testing.assert_close(out.attentions[-1][layer], weights[:, :, -1:])


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:lapa2_ext falls back")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_on_a_gpu(family, cache):
    model = tiny(family).cuda()
    inputs = {name: tensor.cuda() for name, tensor in left_padded(PROMPTS).items()}
    with steer(model, spans=at(*SPANS), alpha=ALPHAS):
        out = run(model, inputs, steps=14, cache_implementation=cache, disable_compile=True)
    assert_matches_oracle(model, out, PROMPTS, BOOSTS)
