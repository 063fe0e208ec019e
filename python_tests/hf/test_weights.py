"""Steering keeps no copy of what belongs to the model, so it follows every change to that."""

import copy
import pickle

import peft
import pytest
import torch
from support.chats import NAMES, chat, chat_ids, letter_tokenizer
from support.models import left_padded, run, tiny
from support.rules import default_log_p, layout_of
from transformers import AutoModelForCausalLM

from lapa2_ext import generate, score, steer, steered

TOKENIZER, CHAT = letter_tokenizer(), chat("AB", "CD", "EF", "GH")
PROMPT = chat_ids(TOKENIZER, CHAT)


def model_of(family="llama", seed=0, **changes):
    return tiny(family, seed, vocab_size=len(NAMES), num_hidden_layers=4, **changes)


def with_lora(**options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    return peft.get_peft_model(model_of(), config).eval()


def assert_steers(bot, reference, atol=2e-4):
    """`reference` has the weights that `bot` should have."""
    out = run(bot, left_padded([PROMPT]), 3)
    expected = default_log_p(
        reference, PROMPT, out.sequences[0, -3:].tolist(), layout_of(PROMPT, 1)
    )
    torch.testing.assert_close(
        torch.cat(out.logits).log_softmax(1), expected.float(), atol=atol, rtol=0
    )


def test_a_lora_counts_once_through_merging_and_unmerging():
    bot, merged = steered(model := with_lora(), TOKENIZER), with_lora().merge_and_unload()
    for change in (model.merge_adapter, model.unmerge_adapter, model.merge_and_unload):
        change()
        assert_steers(bot, merged)


def test_a_disabled_adapter():
    bot = steered(model := with_lora(), TOKENIZER)
    with model.disable_adapter():
        assert_steers(bot, model_of())


def test_assigned_weights_and_a_replaced_layer():
    bot, other = steered(model := model_of(), TOKENIZER), model_of(seed=1)
    assert_steers(bot, model)
    model.load_state_dict(other.state_dict(), assign=True)
    model.lm_head = other.lm_head = torch.nn.Linear(32, len(NAMES))
    assert_steers(bot, other)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_steered_and_has_its_own_weights(copied):
    bot, other = steered(model_of(), TOKENIZER), model_of(seed=1)
    (duplicate := copied(bot)).load_state_dict(other.state_dict())
    assert_steers(duplicate, other)
    assert_steers(bot, model_of())


def test_a_copy_made_in_a_block_is_a_plain_model():
    model, other, inputs = model_of(), model_of(seed=1), left_padded([PROMPT])
    with steer(model, TOKENIZER):
        (duplicate := copy.deepcopy(model)).load_state_dict(other.state_dict())
        torch.testing.assert_close(run(duplicate, inputs).logits, run(other, inputs).logits)


def test_weights_that_a_hook_brings():
    layer = (model := model_of()).model.layers[0].mlp.up_proj
    weight, layer.weight = layer.weight, (empty := torch.nn.Parameter(0 * layer.weight))
    layer.register_forward_pre_hook(lambda *_: setattr(layer, "weight", weight))
    layer.register_forward_hook(lambda *_: setattr(layer, "weight", empty))
    assert_steers(steered(model, TOKENIZER), model_of())


def test_weights_that_are_offloaded_to_disk(tmp_path):
    model_of().save_pretrained(tmp_path)
    places = {"model": "disk", "lm_head": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path
    )
    assert_steers(steered(model, TOKENIZER), model_of())
    options = {"max_new_tokens": 3, "do_sample": False}
    found, expected = (generate(x, TOKENIZER, [CHAT], **options) for x in (model, model_of()))
    assert found == expected
    assert score(model, TOKENIZER, [CHAT], "ab")[0].logprob == pytest.approx(
        score(model_of(), TOKENIZER, [CHAT], "ab")[0].logprob, abs=1e-4
    )


def test_a_first_call_in_training_mode_leaves_nothing_behind():
    model = with_lora(lora_dropout=0.3).train()
    generate(model, TOKENIZER, [CHAT], max_new_tokens=1)
    assert all(module.training for module in model.modules())
    assert_steers(steered(model.eval(), TOKENIZER), with_lora().merge_and_unload())


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_autocast_and_float64(family):
    model, options = model_of(family), {"max_new_tokens": 3, "do_sample": False}
    with torch.autocast("cpu", torch.float16):
        assert_steers(steered(model, TOKENIZER), model, atol=0.1)
        (mixed,) = generate(model, TOKENIZER, [CHAT], **options)
    single = score(model, TOKENIZER, [CHAT], "abc")[0].logprob
    assert generate(model.double(), TOKENIZER, [CHAT], **options) == [mixed]
    assert score(model, TOKENIZER, [CHAT], "abc")[0].logprob == pytest.approx(single, abs=1e-4)
