import pytest
import torch
from support.models import oracle_logits
from support.spans import at
from transformers import GenerationConfig

from lapa2_ext import generate, steer

PREFIX, PROMPTS = "Very positive:", ["The movie", "The old museum by the river", "It"]
GREEDY = {"do_sample": False, "max_new_tokens": 12}


def texts(results):
    return [result.text for result in results]


@pytest.mark.parametrize("anchor", [False, True])
def test_each_token_is_the_oracles_choice(distilgpt2, anchor):
    model, tokenizer = distilgpt2
    alphas = [1.0, 0.5, 0.0]
    results = generate(
        model, tokenizer, PROMPTS, prefix=PREFIX, alpha=alphas, anchor=anchor, **GREEDY
    )
    for prompt, alpha, result in zip(PROMPTS, alphas, results, strict=True):
        ids = tokenizer.encode(f"<|endoftext|>{PREFIX} {prompt}")
        boosts = [(1, 4, alpha)] + [(4, len(ids), alpha)] * anchor
        assert (
            oracle_logits(model, ids, result.token_ids, boosts).argmax(-1).tolist()
            == result.token_ids
        )
        assert (result.prompt, result.text) == (prompt, tokenizer.decode(result.token_ids))


def test_a_system_message_equals_steer_on_the_chat(smollm):
    model, tokenizer = smollm
    chat = [{"role": "system", "content": "Be very sad."}, {"role": "user", "content": "Hello!"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    with steer(model, tokenizer, alpha=1.5, anchor=True):
        expected = model.generate(**inputs, **GREEDY)[0, inputs["input_ids"].shape[1] :]
    (result,) = generate(*smollm, "Hello!", system="Be very sad.", alpha=1.5, anchor=True, **GREEDY)
    assert result.text == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"repetition_penalty": 1.3}])
def test_with_no_prefix_it_is_the_stock_generate(distilgpt2, options):
    model, tokenizer = distilgpt2
    results = generate(model, tokenizer, PROMPTS, **GREEDY, **options)
    for prompt, result in zip(PROMPTS, results, strict=True):
        inputs = tokenizer(tokenizer.bos_token + prompt, return_tensors="pt")
        stock = model.generate(**inputs, **GREEDY, **options)[0, inputs.input_ids.shape[1] :]
        assert result.text == tokenizer.decode(stock, skip_special_tokens=True)


def test_the_batch_size_does_not_change_greedy_texts(distilgpt2):
    whole, parts = (
        generate(*distilgpt2, PROMPTS, prefix=PREFIX, batch_size=n, **GREEDY) for n in (3, 2)
    )
    assert whole == parts


def test_a_seed_repeats_samples_and_spares_the_random_state(distilgpt2):
    def sample(seed):
        return generate(
            *distilgpt2,
            PROMPTS[:2],
            prefix=PREFIX,
            seed=seed,
            num_return_sequences=2,
            max_new_tokens=8,
        )

    state, first = torch.get_rng_state(), sample(1)
    assert torch.equal(torch.get_rng_state(), state)
    assert [result.prompt for result in first] == [PROMPTS[0]] * 2 + [PROMPTS[1]] * 2
    assert len(set(texts(first))) == 4
    assert first == sample(1) != sample(2)


def test_the_default_is_top_200_unless_the_model_samples(distilgpt2, monkeypatch):
    def candidates():
        out = []
        generate(
            *distilgpt2,
            "The",
            max_new_tokens=1,
            custom_generate=lambda _, ids, logits_processor, **__: (
                out.append(logits_processor(ids, torch.randn(1, 500))),
                ids,
            )[1],
        )
        return int(out[0].isfinite().sum())

    assert candidates() == 200
    monkeypatch.setattr(
        distilgpt2[0], "generation_config", GenerationConfig(do_sample=True, top_k=7)
    )
    assert candidates() == 7


def test_a_text_stops_at_its_end_token_or_stop_string(distilgpt2):
    def run(**options):
        return generate(*distilgpt2, PROMPTS, prefix=PREFIX, **GREEDY, **options)

    whole = run()
    end = whole[0].token_ids[3]
    for full, cut in zip(whole, run(eos_token_id=end), strict=True):
        assert cut.token_ids == full.token_ids[: [*full.token_ids, end].index(end)]
    word = distilgpt2[1].decode(end)
    assert run(stop_strings=[word])[0].text == whole[0].text.partition(word)[0] + word


def test_a_generation_config_is_honoured(distilgpt2):
    configured = generate(
        *distilgpt2, PROMPTS, prefix=PREFIX, generation_config=GenerationConfig(**GREEDY)
    )
    assert configured == generate(*distilgpt2, PROMPTS, prefix=PREFIX, **GREEDY)


def test_no_prompts_give_no_results(distilgpt2):
    assert generate(*distilgpt2, [], prefix=PREFIX) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": ["The", "word " * 900]}, "exceed the model's window of 1024"),
        ({"prompts": ["The", None]}, "a prompt must be a text"),
        ({"prefix": " "}, "prefix must be a text that is not empty"),
        ({"prefix": "a", "system": "b"}, "not both"),
        ({"system": "b"}, "no chat template"),
        ({"alpha": float("inf")}, "alpha must be a finite number"),
        ({"min_new_tokens": 300}, "above max_new_tokens"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        ({"top_kk": 3}, "top_kk"),
    ],
)
def test_bad_input_fails_before_any_generation(distilgpt2, options, message):
    model, tokenizer = distilgpt2
    with (
        model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran")),
        pytest.raises(ValueError, match=message),
    ):
        generate(model, tokenizer, **{"prompts": "The", "batch_size": 1, **options})


def test_it_does_not_mix_with_a_steer_block(distilgpt2):
    with (
        steer(distilgpt2[0], spans=at((0, 1))),
        pytest.raises(RuntimeError, match="already inside"),
    ):
        generate(*distilgpt2, "The", prefix=PREFIX)
