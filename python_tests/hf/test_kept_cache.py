"""A KV cache that is kept from turn to turn gives the logits of the chat read afresh."""

import copy

import pytest
import torch
from support.chats import NAMES, chat, chat_ids, letter_tokenizer
from support.models import left_padded, run, tiny
from support.rules import random_heads
from support.spans import at
from transformers import DynamicCache, StaticCache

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


def test_only_the_last_turn_is_read_again():
    bot = steered(model_of("llama"), TOKENIZER)
    _, second, third = converse([bot] * 3, DynamicCache())
    assert second == third == len("CD|\n|assistant\nabc|\n|user\nGH|\n|assistant\n")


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
