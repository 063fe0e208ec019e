"""`Chat` gives the replies of `generate`, reads only what is new, and survives every failure."""

import copy
import json

import peft
import pytest
import torch
from support.chats import NAMES, chat, chat_ids, chat_model, letter_tokenizer
from support.models import Recorder, tiny

from lapa2_ext import Chat, Constant, HeadFloor, Schedule, generate
from lapa2_ext.engine.block_manager import BlockManager

TOKENIZER = letter_tokenizer()
SYSTEM = "Answer in rhymes, and be brief about it."
SETTINGS = {"max_new_tokens": 12, "seed": 3}


def send_as_generate(talk, message, **settings):
    """Compares the logits too. Returns how many tokens were read before the reply's first."""
    ours, theirs, counts = Recorder(), Recorder(), []
    embedding = talk.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, x: counts.append(x[0].numel())):
        result = talk.send(message, logits_processor=[ours], **settings)
    options = talk.settings | settings | {"logits_processor": [theirs]}
    assert [result] == generate(talk.model, TOKENIZER, [talk.messages[:-1]], **options)
    torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-4, rtol=0)
    assert talk.messages[-1] == {"role": "assistant", "content": result.text}
    return max(counts)


@pytest.mark.parametrize(
    "settings",
    [{}, {"boost": 0}, {"guidance": 1}, {"schedule": HeadFloor(0.9, prefill=True)}, {"never": "e"}],
    ids=str,
)
def test_each_turn_reads_the_last_reply_and_the_new_message(settings):
    talk = Chat(chat_model(), TOKENIZER, system=SYSTEM, **SETTINGS, **settings)
    counts = [send_as_generate(talk, f"Question {turn}?") for turn in range(6)]
    assert counts[0] > len(SYSTEM) and max(counts[1:]) < 50
    assert len(chat_ids(TOKENIZER, talk.messages)) > 250


def test_an_edit_is_read_from_where_it_begins():
    talk = Chat(chat_model(), TOKENIZER, chat(SYSTEM, "Hi", "Ho", "One?", "Two."), **SETTINGS)
    send_as_generate(talk, "Three?")
    talk.messages[3]["content"] = "Once?"
    before = len(chat_ids(TOKENIZER, chat(SYSTEM, "Hi"))) + len("Ho")
    assert send_as_generate(talk, "Four?") < len(chat_ids(TOKENIZER, talk.messages[:-1])) - before
    talk.messages.pop()
    assert send_as_generate(talk, None, seed=4) <= 2
    talk.messages = json.loads(json.dumps(chat("Shout.", "Hi", "HO")))
    send_as_generate(talk, "Five?")
    send_as_generate(talk, "Six?", layers=[1], schedule=Constant(3, prefill=True))
    send_as_generate(talk, "Seven?", schedule=Constant(3, prefill=True))


def test_it_follows_changes_to_the_model_and_to_a_schedule():
    class Own(Schedule):
        prefill, value = True, 1.0

        def bias(self, length, size):
            return torch.full_like(length, self.value)

    lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(chat_model(), lora).eval()
    talk = Chat(model, TOKENIZER, system=SYSTEM, **SETTINGS)
    send_as_generate(talk, "One?")
    with model.disable_adapter():
        send_as_generate(talk, "Two?")
    send_as_generate(talk, "Three?")
    model.base_model.model.model.layers[0].mlp.up_proj.weight.data.mul_(2)
    send_as_generate(talk, "Four?")
    talk.settings["schedule"] = own = Own()
    send_as_generate(talk, "Five?")
    own.value = 3.0
    send_as_generate(talk, "Six?")


@pytest.mark.parametrize("loop", [{}, {"use_cache": False}], ids=["ours", "stock"])
def test_a_stream_spells_the_reply_and_counts_only_once_it_has_ended(loop):
    settings = (
        SETTINGS | loop | {"max_new_tokens": 60, "sequence_bias": [[TOKENIZER.encode(" "), 4.0]]}
    )
    talk = Chat(chat_model(), TOKENIZER, system=SYSTEM, **settings)
    before = copy.deepcopy(talk.messages)
    for _ in talk.stream("Left?"):
        break
    assert talk.model.config._attn_implementation == "sdpa"
    overtaken = talk.stream("Overtaken?")
    next(overtaken)
    assert talk.messages == before and talk.last is None
    pieces = [*talk.stream("Hi")]
    assert [*overtaken] == [] and len(pieces) > 2
    (expected,) = generate(talk.model, TOKENIZER, [chat(SYSTEM, "Hi")], **settings)
    assert ("".join(pieces), talk.last) == (expected.text, expected)
    assert talk.messages == chat(SYSTEM, "Hi", expected.text)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("call", [lambda x: x.send("Two?"), lambda x: [*x.stream("Two?")]])
@pytest.mark.parametrize("passes", [1, 3])
def test_a_failure_within_a_pass_changes_nothing(error, call, passes):
    talk = Chat(chat_model(), TOKENIZER, system=SYSTEM, **SETTINGS)
    talk.send("One?")
    before, left = copy.deepcopy(talk.messages), [*range(passes)]

    def fail(*_):
        if not left:
            raise error
        left.pop()

    with talk.model.model.layers[1].register_forward_pre_hook(fail), pytest.raises(error):
        call(talk)
    assert talk.messages == before and talk.model.config._attn_implementation == "sdpa"
    assert send_as_generate(talk, "Three?") < 50


def test_ctrl_c_within_the_cache_s_bookkeeping(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    talk = Chat(chat_model(), TOKENIZER, system=SYSTEM, **SETTINGS)
    talk.send("One?")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BlockManager, "_take", interrupt)
        talk.send("Two?")
    assert send_as_generate(talk, "Three?") > len(SYSTEM)


def test_a_chat_that_outgrows_the_window_loses_nothing():
    talk = Chat(chat_model(), TOKENIZER, system=SYSTEM, **SETTINGS)
    talk.send("One?")
    before = copy.deepcopy(talk.messages)
    with pytest.raises(ValueError, match="window of 1024"):
        talk.send("a" * 1000)
    assert talk.messages == before and send_as_generate(talk, "Two?") < 50


def test_a_model_with_a_recurrent_state():
    sizes = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 512}
    model = tiny("lfm2", vocab_size=len(NAMES), layer_types=["conv", "full_attention"], **sizes)
    talk = Chat(model, TOKENIZER, system=SYSTEM, **SETTINGS)
    for question in ("One?", "Two?"):
        send_as_generate(talk, question)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"messages": chat("A", "B"), "system": "C"}, "have a system message"),
        ({"boost": "high"}, "boost"),
        ({"num_return_sequences": 2}, "one reply"),
    ],
)
def test_bad_settings_are_refused_at_once(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Chat(chat_model(), TOKENIZER, **arguments)
