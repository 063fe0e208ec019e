"""`explain`, against the stock eager model under a mask that is built by hand."""

import copy
import json

import pytest
import torch
from support.browser import opened
from support.chats import (
    NAMES,
    byte_tokenizer,
    chat,
    chat_ids,
    chat_model,
    every_role,
    letter_tokenizer,
)
from support.models import tiny
from support.rules import default_log_p, layout_of
from torch.utils._python_dispatch import TorchDispatchMode

from lapa2_ext import Air, Check, Constant, HeadFloor, Schedule, explain, generate, score
from lapa2_ext.checks.segments import sentence_ranges

MODEL, TOKENIZER = chat_model(), letter_tokenizer()
CHAT, REPLY = chat("Ab cd. Ef gh!\n- ij B", "Cab", "abF", "Gcd H"), "kl mn"
TEXTS = ["Ab cd.", "Ef gh!", "- ij B", "Cab", "abF", "Gcd H"]


@torch.no_grad()
def by_hand(model, prompt, new, biased=range(0), hidden=range(0), window=10**6):
    """Each token's log-probability and its queries' weights, with a bias of 2 after `biased`."""
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    ids = torch.tensor([prompt + new[:-1]])
    mask = torch.ones(ids.shape[1], ids.shape[1]).tril().triu(1 - window).log()
    mask[biased.stop :, biased.start : biased.stop] += 2
    mask[:, hidden.start : hidden.stop] -= 1e4
    out = model(ids, attention_mask=mask[None, None], output_attentions=True)
    log_p = out.logits[0, -len(new) :].log_softmax(1)[range(len(new)), new]
    return log_p, torch.stack(out.attentions)[:, 0, :, -len(new) :].mean(dim=(0, 1))


def place_of(text, prompt):
    start = "".join(NAMES[x] if len(NAMES[x]) == 1 else "\0" for x in prompt).index(text)
    return range(start, start + len(text))


@pytest.mark.filterwarnings("ignore:from token")
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_shares_and_effects(family):
    window = {"sliding_window": 60} if family == "mistral" else {}
    model = tiny(family, vocab_size=len(NAMES), max_position_embeddings=256, **window)
    found = explain(model, TOKENIZER, CHAT, reply=REPLY, schedule=Constant(2, prefill=True))
    prompt, new = chat_ids(TOKENIZER, CHAT), [*map(NAMES.index, REPLY)]
    system, width = place_of(CHAT[0]["content"], prompt), window.get("sliding_window", 10**6)
    log_p, weights = by_hand(model, prompt, new, system, window=width)
    plain_log_p, plain_weights = by_hand(model, prompt, new, window=width)
    assert (found.logprob, found.plain_logprob) == pytest.approx(
        [float(x.sum()) for x in (log_p, plain_log_p)], abs=1e-3
    )
    assert [x.text for x in found.parts] == TEXTS and found.tokens == [*REPLY]
    for part in found.parts:
        own = place_of(part.text, prompt)
        assert part.shares == pytest.approx(weights[:, own].sum(1).tolist(), abs=1e-5)
        assert part.plain_shares == pytest.approx(plain_weights[:, own].sum(1).tolist(), abs=1e-5)
        hidden, _ = by_hand(model, prompt, new, system, own, width)
        assert part.effects == pytest.approx((log_p - hidden).tolist(), abs=1e-3)
        assert part.effect == pytest.approx(sum(part.effects), abs=1e-4)
        assert part.steering == ("bias +2.00" if part.role == "system" else "none")
    assert max(abs(x.effect) for x in found.parts) > 0.01


def test_the_default_is_stated_in_numbers():
    found, prompt = explain(MODEL, TOKENIZER, CHAT, reply="k"), chat_ids(TOKENIZER, CHAT)
    layout, rule, history, question = layout_of(prompt, 1.0), *found.parts[2::2], found.parts[-1]
    expected = default_log_p(MODEL, prompt, [NAMES.index("k")], layout)[0, NAMES.index("k")]
    assert found.logprob == pytest.approx(float(expected), abs=1e-4) and found.decay is None
    assert rule.gain == pytest.approx([1.8] * 3) and rule.nearer == layout.shift
    assert rule.steering == f"gain 1.80, {layout.shift} tokens nearer" and "gain 1.80" in str(found)
    assert history.steering == question.steering == "none"


@pytest.mark.parametrize("options", [{"do_sample": False}, {"seed": 3, "top_k": 20}], ids=str)
def test_the_replies_are_those_of_generate(options):
    found = explain(MODEL, TOKENIZER, CHAT, max_new_tokens=12, boost=3, **options)
    replies = [
        generate(MODEL, TOKENIZER, CHAT, max_new_tokens=12, boost=x, **options)[0] for x in (3, 0)
    ]
    assert [found.reply, found.plain_reply] == [x.text for x in replies]
    assert found.reply != found.plain_reply and len(found.tokens) == len(replies[0].token_ids)


@pytest.mark.parametrize(
    "settings",
    [{"guidance": 2}, {"layers": [1]}, {"schedule": HeadFloor(0.9, prefill=True)}, {"boost": -1}],
    ids=str,
)
def test_other_settings_score_alike(settings):
    found = explain(MODEL, TOKENIZER, [*CHAT, {"role": "assistant", "content": REPLY}], **settings)
    (expected,) = score(MODEL, TOKENIZER, CHAT, REPLY, **settings)
    assert found.logprob == pytest.approx(expected.logprob, abs=1e-4) != found.plain_logprob


def test_named_spans_take_the_place_of_the_sentences():
    found = explain(MODEL, TOKENIZER, CHAT, reply=REPLY, spans=["Ef gh", "cd H"])
    assert [x.text for x in found.parts] == ["Ef gh", "Cab", "abF", "Gcd H", "cd H"]


def test_a_prefix_under_a_schedule_of_ones_own_has_the_papers_figure(tmp_path):
    class Half(Schedule):
        def feedback(self, reading):
            return (0.5 / (1 - 0.5) * (1 - reading.share) / reading.share).log()

    found = explain(MODEL, TOKENIZER, "cd", prefix="Ab:", reply=REPLY, schedule=Half(prefill=True))
    assert [(x.role, x.text) for x in found.parts] == [("prefix", "Ab:"), ("prompt", "cd")]
    assert found.decay.shares["with steering"] == pytest.approx([0.5] * 5, abs=1e-4)
    assert found.decay.shares["predicted without steering"] == [3 / x for x in range(7, 12)]
    found.save(tmp_path / "why.svg")
    assert "predicted without steering" in (tmp_path / "why.svg").read_text()
    air = explain(MODEL, TOKENIZER, "cd", method=Air("Ab:", against="Ef:"), max_new_tokens=3)
    assert air.parts[0].text == "Ab:"


def test_a_character_of_several_tokens_is_shown_once():
    model = tiny("llama", vocab_size=len(byte_tokenizer()), max_position_embeddings=256)
    found = explain(model, byte_tokenizer(), chat("好。是。", "a"), reply="a好b")
    assert found.tokens == ["a", "好", "", "", "b"]
    assert [x.text for x in found.parts] == ["好。", "是。", "a"]


def test_sentences():
    text = 'Ask Dr. Li.  Say "Hi!" Say "Ho." twice.\r\n\r\n1. One. Two\n---\n* 3.5 m'
    expected = ["Ask Dr. Li.", 'Say "Hi!"', 'Say "Ho." twice.', "1. One.", "Two", "---", "* 3.5 m"]
    assert [text[x.start : x.stop] for x in sentence_ranges(text)] == expected


def test_no_tensor_of_queries_times_keys_is_built():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            self.elements = max(self.elements, out.numel() if type(out) is torch.Tensor else 0)
            return out

    model = tiny("llama", vocab_size=len(NAMES), max_position_embeddings=8192)
    with Largest() as largest:
        explain(model, TOKENIZER, chat("Ab. Cd.", "ab" * 2000, "c", "d"), reply=REPLY)
    assert largest.elements <= 4000**2 / 4


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        (CHAT, {"reply": ""}, "the reply is empty"),
        (CHAT, {"reply": 3}, "reply must be a text"),
        ([CHAT, CHAT], {}, "one chat or text, not 2"),
        (CHAT, {"num_return_sequences": 2, "do_sample": True}, "must be 1"),
        (chat("a\n" * 300, "b"), {}, "301 sentences and messages, and the limit is 256"),
    ],
)
def test_bad_input(messages, options, cause):
    with pytest.raises(ValueError, match=cause):
        explain(MODEL, TOKENIZER, messages, **options)


HOSTILE = (
    '</script><img src="http://127.0.0.1:9/x" onerror="document.title=1">[red]$\\frac$ {{ 7 }}'
)


@pytest.fixture(scope="module")
def found():
    return explain(MODEL, TOKENIZER, chat(f"Ab cd.\n{HOSTILE}", "ef"), reply="<b>x</b>", alpha=1)


def test_each_format_keeps_users_text(found, tmp_path):
    for name in ("why.png", "why.svg", "why.json"):
        found.save(tmp_path / name)
    data = json.loads((tmp_path / "why.json").read_text())
    assert (data["format_version"], data["parts"][1]["text"]) == (1, HOSTILE)
    assert data["parts"][0]["shares"] == found.parts[0].shares
    assert "[red]" in str(found) and "<img" not in (tmp_path / "why.svg").read_text()
    with pytest.raises(ValueError, match=r"saved as \.html"):
        found.save(tmp_path / "why.txt")


@pytest.mark.parametrize("place", ["file", "notebook"])
def test_the_page_keeps_users_text_and_asks_for_nothing(found, tmp_path, place):
    found.save(path := tmp_path / "why.html")
    if place == "notebook":
        path.write_text(found._repr_html_())
    with opened(path) as (page, requests, errors):
        frame = page.frames[-1]
        assert frame.locator(".part .text").all_text_contents() == [x.text for x in found.parts]
        assert frame.locator(".token").all_text_contents() == found.tokens
        frame.locator(".part").nth(1).click()
        assert "</script><img" in frame.locator("#choice").text_content()
        assert [frame.locator(f"#{x} polyline").count() for x in ("along", "decay")] == [3, 4]
        assert not frame.locator("img, #reply b").count()
    assert (requests, errors) == ([path.as_uri()], [])


@pytest.mark.parametrize(
    "parts",
    [
        ["Be kind.", "\n", "🚲🚲", "\n", "{", "\n", '    "a": 1', "\n", "}"],
        ["We are Bikes Inc. in St. Olav Street.", " ", "Come in."],
        ["他说\uff1a“你好。”", "", "然后走了。"],
        ["كيف حالك؟", " ", "أنا بخير."],
    ],
)
def test_parts_lose_nothing_and_are_cut_between_sentences(parts):
    model = tiny("llama", vocab_size=len(byte_tokenizer()), max_position_embeddings=256)
    found = explain(model, byte_tokenizer(), chat("".join(parts), "a"), reply="b")
    assert [x.text for x in found.parts] == [*parts[::2], "a"]


def test_checks_judge_both_replies_and_change_neither():
    free = explain(MODEL, TOKENIZER, CHAT, max_new_tokens=12, boost=3)
    checks = [Check(lambda x: x == free.reply.strip(), rule="Ef gh!"), "words>99"]
    found = explain(MODEL, TOKENIZER, CHAT, max_new_tokens=12, boost=3, checks=checks)
    assert (found.reply, found.finish_reason) == (free.reply, "length")
    outcomes = [(x.rule, x.kept, x.kept_without_steering) for x in found.verdicts]
    assert outcomes[:2] == [(None, False, False), ("Ef gh!", True, False)]
    assert {*outcomes[2:]} == {("Ab cd.", None, None), ("- ij B", None, None)}
    assert "fails 1 of 2 checks" in str(found) and "limit of 12 tokens" in str(found)


def test_a_shift_is_reported_only_where_a_layer_makes_it():
    model = tiny("llama", vocab_size=len(NAMES), num_hidden_layers=4)
    found = (explain(model, TOKENIZER, CHAT, reply=REPLY, layers=[x]) for x in (1, 3))
    assert [x.parts[0].nearer > 0 for x in found] == [True, False]


def test_a_system_message_without_letters_is_a_part():
    found = explain(MODEL, TOKENIZER, chat(":-)\n{}", "Hi"), reply=REPLY)
    assert [part.text for part in found.parts] == [":-)", "{}", "Hi"]


@pytest.mark.parametrize("before", ["", "<think> </think> "])
def test_a_given_answer_follows_the_end_of_the_reasoning(before):
    words = f"{{{{ '{before}' if m.role == 'assistant' }}}}{{{{ m.content }}}}"
    tokenizer = letter_tokenizer(every_role(words) + "{{ '<think>' if add_generation_prompt }}")
    found = explain(MODEL, tokenizer, CHAT, reply=REPLY)
    assert "".join(found.tokens) == (before.removeprefix("<think>") or "</think>") + REPLY


def test_a_reply_that_passes_its_checks_may_yet_be_unsound():
    rule = "Never quote a price."
    found = explain(MODEL, TOKENIZER, chat(rule, "How much?"), reply=rule, checks="words<9")
    assert found.fault == "recites the rule" and "not sound: it recites" in found.headline


def test_without_steering_there_is_one_reply_to_show():
    text = str(explain(MODEL, TOKENIZER, CHAT, boost=0, max_new_tokens=4, checks="words>9"))
    assert text.startswith("The reply: ") and "Nothing is steered." in text
    assert "With steering" not in text and "as it does without" not in text
