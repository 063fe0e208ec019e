"""Where a reply ends, and how long a prompt may be."""

import pytest
import torch
from support.chats import NAMES, chat, chat_ids, chat_model, letter_tokenizer
from support.models import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, TextIteratorStreamer

from lapa2_ext import generate, steered

TOKENIZER, CHAT = letter_tokenizer(), chat("Be kind.", "Hi")
SAID = TOKENIZER.encode("Ho<|close|>\n<|open|>user")


def saying():
    upcoming = iter(SAID)
    force = [lambda _, scores: scores.index_fill(1, torch.tensor(next(upcoming)), 1e3)]
    return {"logits_processor": force, "max_new_tokens": len(SAID), "do_sample": False}


@pytest.mark.parametrize(("models_end", "tokenizers_end"), [(2, "</s>"), (None, "<|close|>")])
def test_a_reply_ends_with_its_turn(models_end, tokenizers_end):
    model, tokenizer, prompt = chat_model(), letter_tokenizer(), chat_ids(TOKENIZER, CHAT)
    model.generation_config.eos_token_id, tokenizer.eos_token = models_end, tokenizers_end
    assert generate(model, tokenizer, [CHAT], **saying())[0].text == "Ho"
    assert generate(model, tokenizer, ["A text"], **saying())[0].text == "Ho\nuser"
    assert generate(model, tokenizer, [CHAT], eos_token_id=2, **saying())[0].token_ids == SAID
    out = steered(model, tokenizer).generate(torch.tensor([prompt]), **saying())
    assert out[0].tolist() == prompt + SAID[:3]


def test_a_continuation_keeps_its_space_in_a_vocabulary_without_digits():
    core = Tokenizer(models.WordLevel({"?": 0, "▁ice": 1, "▁melts": 2}, "?"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, unk_token="?")
    options = {"max_new_tokens": 1, "suppress_tokens": [0, 1]}
    assert generate(tiny("llama", vocab_size=3), tokenizer, "ice", **options)[0].text == " melts"


@pytest.mark.parametrize("settings", [{"spans": ["absent"]}, {"boost": "high"}, {"layers": [9]}])
def test_a_stream_ends_when_the_call_is_refused(settings):
    streamer = TextIteratorStreamer(TOKENIZER, timeout=5)
    with pytest.raises(ValueError):
        generate(chat_model(), TOKENIZER, [CHAT], streamer=streamer, **settings)
    assert "".join(streamer) == ""


@pytest.mark.parametrize("kind", ["yarn", "linear", "dynamic"])
def test_a_window_that_scaling_has_widened(kind):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 1e4}
    model = tiny("llama", vocab_size=len(NAMES), max_position_embeddings=16, rope_parameters=rope)
    ids, options = TOKENIZER.encode("<s>" + "ab" * 20), {"max_new_tokens": 3, "do_sample": False}
    expected = model.generate(torch.tensor([ids]), **options)[0, -3:].tolist()
    assert generate(model, TOKENIZER, "ab" * 20, **options)[0].token_ids == expected
    with pytest.raises(ValueError, match="window of 64"):
        generate(model, TOKENIZER, "ab" * 31, **options)


@pytest.mark.parametrize("prompt", ["a " * 10**6, chat("R", "a " * 10**6)], ids=["text", "chat"])
def test_a_prompt_far_past_the_window_is_hardly_read(prompt, monkeypatch):
    tokenizer, read = letter_tokenizer(), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda x, **y: read.append(len(x)) or encode(x, **y))
    with pytest.raises(ValueError, match="window of 1024"):
        generate(chat_model(), tokenizer, [prompt])
    assert sum(read) < 20_000
