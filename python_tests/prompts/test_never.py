"""`never=` keeps texts out of a reply, however the model would spell them."""

import functools
import unicodedata

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chats import NAMES, chat, chat_ids, chat_model, letter_tokenizer
from support.stand_ins import tokenizer as byte_level_tokenizer
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast, TextIteratorStreamer

from lapa2_ext import generate, steer, steered
from lapa2_ext.prompts.never import Ban
from lapa2_ext.prompts.vocabulary import vocabulary_of

MODEL, TOKENIZER = chat_model(), letter_tokenizer()
CHAT = chat("Keep it.", "Hi")


@functools.cache
def with_byte_fallback():
    names = ["<unk>", *(f"<0x{x:02X}>" for x in range(256)), *"▁1eMmapl", "▁M", "ap", "le", "é"]
    pairs = [("▁", "M"), ("a", "p"), ("l", "e")]
    core = Tokenizer(models.BPE({x: i for i, x in enumerate(names)}, pairs, byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(left=1),
    )
    core.decoder = decoders.Sequence([*steps])
    return PreTrainedTokenizerFast(tokenizer_object=core)


def first_refused(tokenizer, texts, ids):
    ban = Ban(vocabulary_of(tokenizer), texts)
    return next((i for i, x in enumerate(ids) if x in ban.tokens_after(ids[:i])), None)


@pytest.fixture(scope="module", params=["gpt2", "bytes", "fallback"])
def tokenizer(request):
    if request.param == "gpt2":
        return request.getfixturevalue("distilgpt2")[1]
    return byte_level_tokenizer() if request.param == "bytes" else with_byte_fallback()


@pytest.mark.parametrize(
    ("banned", "reply", "is_refused"),
    [
        ("MAPLE40", "Use MAPLE40.", True),
        ("MAPLE40", "use maple40", True),
        ("MAPLE40", "It is MAPLE4!", True),
        ("MAPLE40", "It is MAPLE-40!", True),
        ("MAPLE40", "maple 40", True),
        ("MAPLE40", "Maple syrup, 40 ml", False),
        ("Voltaro", "(VOLTAR", True),
        ("Ford", "for you", False),
        ("Teams", "a team", False),
        ("Plan B", "plan a plant", False),
        ("7391", "in 739", False),
        ("can't", "can\u2019t", True),
        ("O\u2019Brien", "o'brien", True),
        ("MAPLE40", "MAP\N{SOFT HYPHEN}LE\N{NON-BREAKING HYPHEN}40", True),
        ("maple", "\uff4d\uff41\N{ZERO WIDTH SPACE}ple", True),
        ("İzmir", "izmir", True),
        ("izmir", "İZMİR", True),
        ("été", "e\u0301té", True),
        ("개", "고객", False),
        ("사과", "사관", False),
        ("사과", unicodedata.normalize("NFD", "사과"), True),
        ("ハ", "パン", False),
        ("™", "atmosphere", False),
        ("think", "Dry.</think>Yes", False),
        ("think", "I think", True),
        ("Voltaro", "the voltage", False),
        ("Straße", "STRASSE", True),
        ("Émile", unicodedata.normalize("NFD", "émile"), True),
        ("Москва", "это Москва".upper(), True),
        ("Москва", "моск и Минск", False),
        ("東京", "東京都", True),
        ("東京", "東海と京都", False),
        ("New York", "new \n york", True),
        ("and", "an ant", False),
        ("and", "sandy", True),
        ("a.c", "abc", False),
    ],
)
def test_what_is_refused(tokenizer, banned, reply, is_refused):
    ids = tokenizer.encode(reply, add_special_tokens=False)
    assert (first_refused(tokenizer, [banned], ids) is not None) == is_refused


@settings(deadline=None, max_examples=60)
@given(
    st.lists(st.sampled_from(["map", "MA", "p", "le", "LE", "4", "é", "É", " ", "🙂"]), max_size=9)
)
def test_the_ban_falls_on_the_first_token_that_spells_the_text(distilgpt2, pieces):
    """Each piece is tokenized alone, which gives many tokenizations of one text."""
    tokenizer = distilgpt2[1]
    ids = [token for piece in pieces for token in tokenizer.encode(piece)]
    said = (tokenizer.decode(ids[: i + 1]).lower() for i in range(len(ids)))
    expected = next((i for i, x in enumerate(said) if "maple" in x or "é🙂" in x), None)
    assert first_refused(tokenizer, ["Maple", "É🙂"], ids) == expected


def test_a_special_token_does_not_hide_a_text():
    ids = [NAMES.index(x) for x in ("x", *["<s>"] * 40, "y")]
    assert first_refused(TOKENIZER, ["xy"], ids) == len(ids) - 1


class Insisting:
    """Makes the model want to say a text."""

    def __init__(self, text):
        self.ids, self.width = TOKENIZER.encode(text), None

    def __call__(self, ids, scores):
        self.width = self.width or ids.shape[1]
        return scores.index_fill(1, torch.tensor(self.ids[ids.shape[1] - self.width]), 50)


def options(**others):
    return {"logits_processor": [Insisting("a SECRET b")], "max_new_tokens": 10, **others}


@pytest.mark.parametrize(
    "search", [{"do_sample": False}, {"num_return_sequences": 3}, {"num_beams": 2}]
)
def test_each_row_has_its_own_texts(search):
    never, boost = [["secret"], None, ["other"]], [0, 1, 1]
    results = generate(MODEL, TOKENIZER, [CHAT] * 3, never=never, boost=boost, **options(**search))
    texts = [x.text for x in results]
    banned, free = texts[: len(texts) // 3], texts[len(texts) // 3 :]
    assert {*free} == {"a SECRET b"}
    assert all(x.endswith(" b") and "secret" not in x.lower() for x in banned)


def test_all_calls_agree_and_the_stream_is_clean():
    (result,) = generate(MODEL, TOKENIZER, [CHAT], never="secret", **options(do_sample=False))
    ids, streamer = torch.tensor([chat_ids(TOKENIZER, CHAT)]), TextIteratorStreamer(TOKENIZER, True)
    with steer(MODEL, TOKENIZER, never=["secret"]):
        MODEL.generate(ids, **options(streamer=streamer))
    out = steered(MODEL, TOKENIZER, never={"secret"}).generate(ids, **options())
    assert out[0, ids.shape[1] :].tolist() == result.token_ids
    assert "".join(streamer) == TOKENIZER.decode(result.token_ids)
    assert "SECRET" not in result.text


def test_it_needs_nothing_to_boost_and_ignores_the_prompt(distilgpt2):
    model, tokenizer = distilgpt2
    inputs = tokenizer("The President of the United", return_tensors="pt")

    def after(banned):
        with steer(model, tokenizer, never=[banned]):
            return tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1:])

    assert after("United States") == " States" != after("states")


def test_what_is_left_of_a_long_word_is_allowed_if_the_vocabulary_has_it(distilgpt2):
    tokenizer = distilgpt2[1]
    assert first_refused(tokenizer, ["Windows"], tokenizer.encode("Open a window.")) is None


def test_a_token_that_was_added_later():
    tokenizer = letter_tokenizer()
    assert first_refused(tokenizer, ["Acme"], [10]) is None
    tokenizer.add_tokens(["Acme", "<tool_call>"])
    assert first_refused(tokenizer, ["Acme"], tokenizer.encode("Acme")) == 0
    assert first_refused(tokenizer, ["call"], tokenizer.encode("<tool_call>")) is None
    assert first_refused(tokenizer, ["<tool_call>"], tokenizer.encode("<tool_call>")) == 0


def test_a_continued_message_counts():
    messages, settings = [*CHAT, *chat(None, None, "a SEC")], {"never": "secret", "boost": 0}
    more = {"logits_processor": [Insisting("RET")], "max_new_tokens": 3, "do_sample": False}
    (result,) = generate(
        MODEL, TOKENIZER, [messages], continue_final_message=True, **settings, **more
    )
    inputs = TOKENIZER.apply_chat_template(
        messages, continue_final_message=True, return_tensors="pt"
    )
    out = steered(MODEL, TOKENIZER, **settings).generate(**inputs, **more)
    assert (
        result.text[:2] == "RE"
        and result.text != "RET"
        and out[0, -3:].tolist() == result.token_ids
    )


@pytest.mark.parametrize(
    ("never", "message"),
    [([" "], "not empty"), ([3], "not empty"), (["a"] * 101, "limit is 100"), ("a" * 201, "200")],
)
def test_bad_texts_are_named(never, message):
    with pytest.raises(ValueError, match=message):
        generate(MODEL, TOKENIZER, [CHAT], never=never)
