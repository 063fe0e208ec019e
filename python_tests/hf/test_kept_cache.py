"""A KV cache that is kept from turn to turn gives the logits of the chat read afresh."""

import copy

import pytest
import torch
from support.chats import NAMES, chat, chat_ids, letter_tokenizer
from support.models import left_padded, run, tiny
from support.rules import random_heads
from support.spans import at
from transformers import DynamicCache, DynamicLayer, StaticCache

from lapa2_ext import HeadFloor, steer, steered
from lapa2_ext.hf.models import CACHE

pytestmark = pytest.mark.filterwarnings("ignore:from token")

TOKENIZER, STEPS = letter_tokenizer(), 3
SETTINGS = {
    "the default": {},
    "alpha": {"alpha": 2},
    "a floor": {"schedule": HeadFloor(0.8, prefill=True), "anchor": True},
    "guidance": {"guidance": 1},
    "heads": {"heads": "heads"},
}


def model_of(family, **changes):
    return tiny(family, vocab_size=len(NAMES), max_position_embeddings=256, **changes)


def converse(bots, cache, questions=("CD", "GH", "IJ"), systems=("AB",)):
    """Checks each turn against a fresh one. Returns how many tokens each turn's prefill read."""
    chats, read = [chat(system) for system in systems], []
    for bot, question in zip(bots, questions, strict=True):
        chats = [[*x, {"role": "user", "content": question}] for x in chats]
        inputs, widths = left_padded([chat_ids(TOKENIZER, x) for x in chats]), []
        fresh = run(bot, inputs, STEPS, suppress_tokens=[*range(7)])
        with counting(bot, widths):
            kept = run(bot, inputs, STEPS, suppress_tokens=[*range(7)], **{CACHE: cache})
        torch.testing.assert_close(kept.logits, fresh.logits, atol=1e-4, rtol=0)
        replies = TOKENIZER.batch_decode(kept.sequences[:, -STEPS:])
        chats = [
            [*x, {"role": "assistant", "content": y}] for x, y in zip(chats, replies, strict=True)
        ]
        read.append(widths[0])
    return read


def counting(bot, widths):
    return bot.model.embed_tokens.register_forward_pre_hook(
        lambda _, x: widths.append(x[0].shape[1])
    )


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_each_setting(family, setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random_heads(model := model_of(family), tmp_path / "heads")
    bot = steered(model, TOKENIZER, **SETTINGS[setting])
    converse([bot] * 3, DynamicCache(config=model.config), systems=("AB", "ACCB"))


def test_only_the_last_reply_is_read_again():
    bot = steered(model_of("llama"), TOKENIZER)
    _, second, third = converse([bot] * 3, DynamicCache())
    assert second == len("abc|\n|user\nGH|\n|assistant\n") == third - len("nt\n")  # the opening


def test_a_static_cache():
    model = model_of("llama")
    converse([steered(model, TOKENIZER)] * 3, StaticCache(model.config, max_cache_len=128))


def test_the_settings_may_change_between_turns():
    model = model_of("llama")
    settings = ({"boost": 2}, {"boost": 0}, {"schedule": HeadFloor(0.8, prefill=True)})
    converse([steered(model, TOKENIZER, **x) for x in settings], DynamicCache())


def test_a_returned_cache_a_copy_and_an_edited_chat():
    model, first = model_of("llama"), chat("AB", "CD", "EF", "GH")
    with steer(model, TOKENIZER):
        cache = run(model, left_padded([chat_ids(TOKENIZER, first)]), STEPS)[CACHE]
        for messages in (first, chat("AB", "CX", "EF", "GH", "IJ", "K"), chat("AB", "C")):
            inputs = left_padded([chat_ids(TOKENIZER, messages)])
            kept = run(model, inputs, STEPS, **{CACHE: copy.deepcopy(cache)})
            torch.testing.assert_close(
                kept.logits, run(model, inputs, STEPS).logits, atol=1e-4, rtol=0
            )


def test_a_cache_that_a_plain_pass_filled():
    model, inputs = (
        model_of("llama"),
        left_padded([chat_ids(TOKENIZER, chat("AB", "CD", "EF", "GH"))]),
    )
    with torch.no_grad():
        cache = model(inputs["input_ids"][:, :-1], use_cache=True)[CACHE]
    with steer(model, TOKENIZER):
        kept, fresh = run(model, inputs, STEPS, **{CACHE: cache}), run(model, inputs, STEPS)
    torch.testing.assert_close(kept.logits, fresh.logits, atol=1e-4, rtol=0)


def test_a_pass_that_was_stopped_halfway():
    def stop(*_):
        raise KeyboardInterrupt

    bot, cache = steered(model_of("llama"), TOKENIZER), DynamicCache()
    converse([bot], cache, questions=["CD"])
    inputs = left_padded([chat_ids(TOKENIZER, chat("AB", "CD", "EF", "GH"))])
    with bot.model.layers[1].register_forward_pre_hook(stop), pytest.raises(KeyboardInterrupt):
        run(bot, inputs, STEPS, **{CACHE: cache})
    converse([bot] * 3, cache)


def test_stale_tokens_that_cannot_be_read_again_are_refused():
    model = model_of("llama")
    with steer(model, spans=at((0, 2)), alpha=1):
        out = run(model, left_padded([[20, 21, 22]]), STEPS)
        inputs = {"input_ids": out.sequences[:, -1:], "attention_mask": torch.ones(1, 3 + STEPS)}
        with pytest.raises(ValueError, match="pass the input_ids of the whole text"):
            run(model, inputs, STEPS, **{CACHE: out[CACHE]})


SHORT, LONG = chat("AB", "CD"), chat("AB", "CD", "EF", "GH")  # of 31 and 55 tokens


def check_calls(model, calls, cache=None):
    """Each call has its chats and its options."""
    bot, cache = steered(model, TOKENIZER), cache or DynamicCache(config=model.config)
    for chats, options in calls:
        inputs = left_padded([chat_ids(TOKENIZER, x) for x in chats])
        fresh = run(steered(copy.deepcopy(model), TOKENIZER), inputs, STEPS, **options)
        kept = run(bot, inputs, STEPS, **options, **{CACHE: cache})
        torch.testing.assert_close(kept.logits, fresh.logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"prompt_lookup_num_tokens": 2},
        {"assistant_model": model_of("llama", seed=1)},
        {"num_beams": 3},
    ],
    ids=lambda x: next(iter(x)),
)
def test_other_searches_before_and_after_a_plain_one(options):
    calls = [([SHORT], options), ([LONG], options), ([LONG], {}), ([LONG], options)]
    check_calls(model_of("llama"), calls)


@pytest.mark.parametrize("kind", ["dynamic", "static", "recurrent"])
def test_another_number_of_rows(kind):
    model = model_of("llama")
    if kind == "recurrent":
        sizes = {"intermediate_size": 48, "num_key_value_heads": 2}
        model = model_of("lfm2", layer_types=["conv", "full_attention"], **sizes)
    cache = StaticCache(model.config, max_cache_len=64) if kind == "static" else None
    check_calls(model, [([SHORT], {}), ([SHORT, LONG], {}), ([LONG], {})], cache)


@pytest.mark.parametrize("switch", [32, 40])
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_across_the_length_at_which_the_frequencies_change(kind, switch):
    rope, window = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}, switch
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        rope["original_max_position_embeddings"], window = switch, 4 * switch
    sizes = {"vocab_size": len(NAMES), "max_position_embeddings": window}
    model = tiny("llama", rope_parameters=rope, **sizes)
    check_calls(model, [([x], {}) for x in (SHORT, LONG, LONG, SHORT)])


def test_a_saved_cache_opens_like_a_stock_one_and_keeps_its_note(tmp_path):
    model, inputs = model_of("llama"), left_padded([chat_ids(TOKENIZER, SHORT)])
    torch.save(run(steered(model, TOKENIZER, boost=3), inputs, STEPS)[CACHE], tmp_path / "cache")
    with torch.serialization.safe_globals([DynamicCache, DynamicLayer]):
        check_calls(model, [([LONG], {})], torch.load(tmp_path / "cache"))
