"""Characters and tokens, against each tokenizer's own offsets."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.chats import byte_tokenizer, chat, dictated
from support.models import tiny
from transformers import AutoTokenizer, CLIPImageProcessorPil, LlavaProcessor

from lapa2_ext import Span, generate, score, steer
from lapa2_ext.control.spans import LONGEST_TEXT
from lapa2_ext.prompts.chat import Encoder
from lapa2_ext.prompts.locator import Locator
from lapa2_ext.prompts.tokens import new_text

PIECES = [*"ab:\né😀🌑🌒漢字яЖشकि\ufffd", " a", "👩\u200d🚀", "🇫🇷", "ไทย"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=40).map("".join)
BYTES = byte_tokenizer()
MODEL = tiny("llama", vocab_size=len(BYTES), max_position_embeddings=1024)
examples = settings(max_examples=150, deadline=None, derandomize=True)


@pytest.fixture(scope="module", params=["byte fallback", "byte-level"])
def tokenizer(request):
    is_fallback = request.param == "byte fallback"
    return BYTES if is_fallback else AutoTokenizer.from_pretrained("openai-community/gpt2")


@examples
@given(TEXTS, st.data())
def test_characters_map_to_their_tokens(tokenizer, text, data):
    text = f"x{text}"
    start = data.draw(st.integers(0, len(text) - 1))
    stop = data.draw(st.integers(start + 1, len(text)))
    found = tokenizer(text, return_offsets_mapping=True)
    hits = [i for i, (a, b) in enumerate(found.offset_mapping) if a < stop and start < b]
    row = Locator(tokenizer, found.input_ids, "it")
    assert (row.text, row.tokens_of(range(start, stop))) == (text, range(hits[0], hits[-1] + 1))
    wanted = text[start:stop]
    if wanted == wanted.strip() and text.find(wanted) == start:
        assert row.locate(Span(wanted)) == range(hits[0], hits[-1] + 1)


@examples
@given(TEXTS)
def test_new_tokens_give_their_text(tokenizer, text):
    assert new_text(tokenizer, tokenizer.encode(text), joins=True) == text


@examples
@given(TEXTS, st.integers(1, 3))
def test_a_character_that_was_cut_off_spoils_no_other(tokenizer, text, cut):
    ids = tokenizer.encode(text) + tokenizer.encode("𓂀")[:-cut]
    assume(not text.endswith("\ufffd"))
    assert new_text(tokenizer, ids, joins=True).rstrip("\ufffd") == text


@pytest.mark.parametrize("prompt", ["I like 🌴", "漢", "So"])
@pytest.mark.parametrize("reply", ["🌵 too", " and я"])
def test_a_continuation_can_be_joined_to_its_prompt(prompt, reply):
    ids = BYTES.encode(reply)
    assert dictated(MODEL, BYTES, ids, prompt, prefix="Glad:").text == reply
    begun = chat("Be brief.", "Well?", prompt)
    assert dictated(MODEL, BYTES, ids, begun, continue_final_message=True).text == reply
    assert dictated(MODEL, BYTES, ids, begun[:2]).text == reply.lstrip()


@pytest.mark.parametrize("text", [" sat", "ing", "🌵"])
def test_score_adds_no_space_to_a_continuation(text):
    spacing = byte_tokenizer(leading_space=True)
    assert Encoder(spacing).continuation(text) == BYTES.encode(text)
    assert score(MODEL, spacing, "A man", text, prefix="Sad:")[0].token_ids == BYTES.encode(text)


def test_decoding_grows_as_the_row_does(monkeypatch):
    """However many places are looked up, and however much white space a span has."""
    decoded, decode = [], BYTES.decode
    monkeypatch.setattr(BYTES, "decode", lambda x, **y: decoded.append(len(x)) or decode(x, **y))

    def tokens_decoded(size):
        decoded.clear()
        row = Locator(BYTES, BYTES.encode("a" + " " * size + "b" + "🌑" * size), "it")
        assert row.find(" " * size + "b") == range(1, size + 2)
        for at in range(0, 2 * size, 10):
            row.tokens_of(range(at, at + 1))
        return sum(decoded)

    assert tokens_decoded(2000) < 5 * tokens_decoded(500)


def test_a_spans_text_has_a_limit():
    assert Span("a" * LONGEST_TEXT).text
    with pytest.raises(ValueError, match="limit of 100,000 characters"):
        Span("a" * (LONGEST_TEXT + 1))


def test_a_processor_is_refused_by_name():
    processor = LlavaProcessor(CLIPImageProcessorPil(), BYTES, patch_size=14)
    with pytest.raises(ValueError, match=r"LlavaProcessor .* \.tokenizer"):
        generate(MODEL, processor, "Hi", prefix="Glad:")
    with pytest.raises(ValueError, match="LlavaProcessor"), steer(MODEL, processor):
        pass
