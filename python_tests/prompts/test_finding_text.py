"""Prefixes and chat messages, found among real tokenizers' ids."""

import copy

import pytest
import torch
from support.spans import at
from transformers import AutoTokenizer

from lapa2_ext import steer
from lapa2_ext.prompts.locator import Locator
from lapa2_ext.prompts.markers import Markers

TOKENIZERS = ["openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"]


@pytest.fixture(scope="module", params=TOKENIZERS)
def tokenizer(request):
    return AutoTokenizer.from_pretrained(request.param)


def by_offsets(tokenizer, text, start, stop):
    """The oracle: the tokens whose characters overlap text[start:stop], by their offsets."""
    offsets = tokenizer(text, return_offsets_mapping=True)["offset_mapping"]
    hits = [i for i, (a, b) in enumerate(offsets) if a < stop and start < b]
    return range(hits[0], hits[-1] + 1)


@pytest.mark.parametrize(
    ("before", "wanted", "after"),
    [
        ("", "Very positive:", " The movie"),
        ("Style. ", "Very positive:", "The movie"),
        ("concatenate the ", "cat", " and the cat"),
        ("un", "believ", "able"),
        ("A ", "café, olé", " visit"),
    ],
)
def test_a_text_is_found_in_its_context(tokenizer, before, wanted, after):
    text = before + wanted + after
    found = Locator(tokenizer, tokenizer.encode(text), "it").find(wanted, whole_words=True)
    assert found == by_offsets(tokenizer, text, len(before), len(before + wanted))


def test_an_absent_text_is_not_found(tokenizer):
    with pytest.raises(ValueError, match="'🙁' was not found in it"):
        Locator(tokenizer, tokenizer.encode("Very negative: 😀"), "it").find("🙁")


@pytest.mark.parametrize(
    ("wanted", "text", "tokens"),
    [
        ("Review:\n", "Review:\nThe", "Review:\n"),
        ("Review: ", "Review: The", "Review:"),
        ("\nReview", "A\nReview", "\nReview"),
        ("Review\n", "Review: The", None),
    ],
)
def test_white_space_counts_only_as_tokens_of_its_own(gpt2, wanted, text, tokens):
    ids = gpt2[1].encode(text)
    found = Locator(gpt2[1], ids, "it").find(wanted)
    assert gpt2[1].decode(ids[found.start : found.stop]) == (tokens or "Review")


def steered_logits(model, inputs, *args, **options):
    with steer(model, *args, alpha=1.0, **options):
        out = model.generate(
            **inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
        )
    return torch.stack(out.logits)


CHATS = [
    [{"role": "system", "content": "system"}, {"role": "user", "content": "Hi"}],
    [
        {"role": "system", "content": "Be very sad.\nAlways."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Oh."},
        {"role": "user", "content": "Tell me more"},
    ],
]


def test_the_default_span_of_a_chat_is_the_system_text(smollm):
    model, tokenizer = smollm
    inputs = tokenizer.apply_chat_template(
        CHATS, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    spans = [(3, 3 + len(tokenizer.encode(chat[0]["content"]))) for chat in CHATS]
    found = steered_logits(model, inputs, tokenizer)
    assert torch.equal(found, steered_logits(model, inputs, spans=at(*spans)))
    assert not torch.equal(found, steered_logits(model, inputs, spans=at((1, 2))))


def test_a_prefix_is_found_in_each_row(smollm):
    model, tokenizer = smollm
    inputs = tokenizer(["Be sad. Go", "Now then: Be sad. Go"], padding=True, return_tensors="pt")
    found = steered_logits(model, inputs, tokenizer, prefix="Be sad.")
    assert torch.equal(found, steered_logits(model, inputs, spans=at((0, 3), (3, 6))))
    with pytest.raises(ValueError, match="'Now then' was not found in row 0"):
        steered_logits(model, inputs, tokenizer, prefix="Now then")


def test_a_chat_without_a_system_message(smollm):
    model, tokenizer = smollm
    inputs = tokenizer.apply_chat_template(CHATS[0][1:], return_tensors="pt")
    with pytest.warns(UserWarning, match="default system message"):
        steered_logits(model, inputs, tokenizer)
    with pytest.raises(ValueError, match="no system message was found in row 0"):
        steered_logits(model, tokenizer("Hi", return_tensors="pt"), tokenizer)


TEMPLATES = {
    "special tokens": None,
    "plain markers": "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}",
    "a header of its own": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'system' %}Today: 1 May\n\n{% endif %}"
        "{{ m.content }}<|im_end|>{% endfor %}"
    ),
}


def with_template(tokenizer, template):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer


@pytest.mark.parametrize("kind", TEMPLATES)
def test_messages_are_found_without_their_markers(smollm, kind):
    tokenizer = with_template(smollm[1], TEMPLATES[kind])
    text = tokenizer.apply_chat_template(CHATS[1], tokenize=False)
    found = [(role, text[at.start : at.stop]) for role, at in Markers(tokenizer).messages(text)]
    assert found == [(message["role"], message["content"]) for message in CHATS[1]]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("<u>{% for m in messages %}{{ m.content }}\n\n{% endfor %}", "merges the system message"),
        ("{{ messages[-1].content }}", "leaves out the system message"),
        ("{{ raise_exception('No system role') }}", "refuses a system message: No system role"),
    ],
)
def test_templates_that_hide_the_system_message_are_refused(smollm, template, message):
    tokenizer = with_template(smollm[1], template)
    with pytest.raises(ValueError, match=message):
        steered_logits(smollm[0], tokenizer("<u>A\n\nB", return_tensors="pt"), tokenizer)
