"""`steered`, and threads that outlive a `steer` block."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from support.chats import chat, chat_model, letter_tokenizer
from support.models import FAMILIES, assert_matches_oracle, left_padded, run, tiny
from support.spans import at
from transformers import pipeline

from lapa2_ext import Constant, generate, steer, steered

pytestmark = pytest.mark.filterwarnings("ignore:from token")
PROMPTS = [[1, 11, 12, 13, 14, 15, 16], [1, 21, 22, 23]]
BATCH = left_padded(PROMPTS)


def snapshot(model):
    modules = [(set(vars(x)), len(x._forward_pre_hooks)) for x in model.modules()]
    return modules, model.config._attn_implementation


@pytest.mark.parametrize("family", FAMILIES)
def test_many_run_at_once_beside_the_original(family):
    model, alphas = tiny(family), [2, 0.5, -1]
    model.set_attn_implementation("eager")
    before, in_step = snapshot(model), threading.Barrier(4, timeout=60)
    bots = [steered(model, spans=at((1, 3)), alpha=alpha) for alpha in alphas]

    def meet(ids, scores):
        in_step.wait()
        return scores

    with ThreadPoolExecutor(4) as pool:
        outs = [*pool.map(lambda x: run(x, BATCH, logits_processor=[meet]), [*bots, model])]
    for out, alpha in zip(outs, [*alphas, 0], strict=True):
        assert_matches_oracle(model, out, PROMPTS, [[(1, 3, alpha)]] * 2)
    assert snapshot(model) == before
    assert [*map(id, bots[0].parameters())] == [*map(id, model.parameters())]


def test_one_made_from_a_steered_model_has_only_its_own_settings():
    model, bots = tiny("llama"), []

    def make(ids, scores):
        bots.append(steered(model, spans=at((1, 3)), alpha=1))
        return scores

    with steer(model, spans=at((0, 2)), alpha=3):
        run(model, BATCH, steps=1, logits_processor=[make])
    bots.append(steered(steered(model, spans=at((0, 2)), alpha=3), spans=at((1, 3)), alpha=1))
    for bot in bots:
        assert_matches_oracle(model, run(bot, BATCH), PROMPTS, [[(1, 3, 1)]] * 2)


@pytest.mark.parametrize("kind", ["lora", "prefix"])
def test_an_adapter(kind):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    if kind == "prefix":
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(tiny("llama"), config).eval()
    with steer(model, spans=at((1, 3)), alpha=2):
        expected = run(model, BATCH).logits
    torch.testing.assert_close(
        run(steered(model, spans=at((1, 3)), alpha=2), BATCH).logits, expected
    )


def test_it_is_freed_and_refuses_what_would_skip_the_bias():
    bot = steered(tiny("llama"), spans=at((1, 3)))
    run(bot, BATCH)
    with pytest.raises(RuntimeError, match="score gives"):
        bot(**BATCH)
    with pytest.raises(RuntimeError, match="came from steered"):
        generate(bot, letter_tokenizer(), "A")
    reference = weakref.ref(bot)
    del bot
    gc.collect()
    assert reference() is None


def test_a_pipeline():
    model, tokenizer, messages = chat_model(), letter_tokenizer(), chat("Rhyme.", "Hi")
    settings, options = (
        {"schedule": Constant(5, prefill=True)},
        {"max_new_tokens": 8, "do_sample": False},
    )
    texts = [
        pipeline("text-generation", x, tokenizer=tokenizer, device="cpu")(messages, **options)
        for x in (steered(model, tokenizer, **settings), model)
    ]
    ours, plain = (text[0]["generated_text"][-1]["content"] for text in texts)
    assert ours == generate(model, tokenizer, messages, **settings, **options)[0].text != plain


def test_a_block_restores_the_model_while_other_threads_live():
    model, ended = tiny("llama"), threading.Event()
    before = snapshot(model)
    with ThreadPoolExecutor(1) as pool:
        with steer(model, spans=at((1, 3)), alpha=2):
            late = pool.submit(lambda: ended.wait() and run(model, BATCH))
        after = snapshot(model)
        ended.set()
    assert after == before
    assert_matches_oracle(model, late.result(), PROMPTS, [[], []])
