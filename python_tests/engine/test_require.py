"""`require=` on a model whose replies the test dictates, by what its prompt says."""

import copy
import json
import warnings

import pytest
import torch
from support.chats import NAMES, chat, chat_model, letter_tokenizer

from lapa2_ext import Chat, Check, compare, generate, score, steer, steered
from lapa2_ext.control.steering import Steering
from lapa2_ext.control.tries import Tries

TOKENIZER = letter_tokenizer()
RULES = "You sell plants. Name the shop, Greenacre, in each reply."
CHAT = chat(RULES, "Do ferns need shade?")
ANSWER = "Ferns like shade. Water them weekly. Feed them in spring."
LOOPS = pytest.mark.parametrize("loop", [{}, {"use_cache": False}], ids=["ours", "stock"])
pytestmark = pytest.mark.filterwarnings("error:no try passed")


def model_that_ends():
    model = chat_model()
    model.generation_config.eos_token_id = TOKENIZER.eos_token_id
    return model


def saying(*texts, reminded=None):
    """A processor that spells the first of these texts which the reply so far begins, and likes
    the others' letters next best. After a reminder it spells `reminded`."""

    def process(ids, scores):
        scores = torch.full_like(scores, -60.0)
        for row, own in zip(ids, scores, strict=True):
            prompt, _, reply = TOKENIZER.decode(row).rpartition("assistant\n")
            choices = [reminded] if reminded and prompt.count("Greenacre") > 1 else texts
            for rank, text in reversed([*enumerate(choices)]):
                if text.startswith(reply):
                    own[NAMES.index(text[len(reply) :][:1] or "</s>")] = -20.0 * rank
        return scores

    return [process]


def reply_to(require, *texts, prompt=CHAT, reminded=None, **options):
    options = {"do_sample": False, "max_new_tokens": 120, "require": require, **options}
    processors = saying(*texts, reminded=reminded)
    return generate(model_that_ends(), TOKENIZER, [prompt], logits_processor=processors, **options)[
        0
    ]


@LOOPS
@pytest.mark.parametrize(
    ("require", "texts", "expected"),
    [
        (["starts:Ferns", "ends:spring", "words<20"], [ANSWER], ANSWER),
        ("starts:ferns", [f"**{ANSWER}"], f"**{ANSWER}"),
        ("starts:Well,", [ANSWER, "Well, ferns love shade."], "Well, ferns love shade."),
        ("starts:Yes", [ANSWER, "Yes", "Yes, ferns do."], "Yes, ferns do."),
        ("ends:Bye!", [ANSWER], f"{ANSWER} Bye!"),
        ("ends:Bye!", ["Bye! Ferns like shade."], "Ferns like shade. Bye!"),
        ("ends:Bye!", ["- Ferns\n- Shade"], "- Ferns\n- Shade\n\nBye!"),
        (["ends:Bye!", "sentences<=2"], [ANSWER], "Ferns like shade. Bye!"),
        ("words<8", [ANSWER], "Ferns like shade. Water them weekly."),
        ("words<7", ["1. Ferns like shade\n2. Water them weekly"], "1. Ferns like shade"),
        (["uppercase", "ends:Bye"], ["Ferns do."], "FERNS DO. BYE"),
        ("lowercase", [ANSWER], ANSWER.lower()),
        ("never:like", [ANSWER, "Ferns love shade."], None),
        ("never:fern", [ANSWER], ANSWER),
        ("json", [ANSWER, '{"answer": true}'], '{"answer": true}'),
        ("json", [ANSWER, "[]", '{"answer": true}'], '{"answer": true}'),
        ("json", ['```json\n["ferns"]\n```'], '["ferns"]'),
        ("starts:So", ["<think>Hm.</think>Ferns do.", "<think>Hm.</think>So, ferns do."], 1),
        ("never:Hm", ["<think>Hm.</think>Ferns do."], 0),
    ],
    ids=str,
)
def test_what_can_be_enforced_takes_one_try(require, texts, expected, loop):
    if expected is None:  # the ban falls on the word's last letter
        texts, expected = [ANSWER, "Ferns liking shade."], "Ferns liking shade."
    reply = reply_to(require, *texts, **loop)
    expected = texts[expected] if isinstance(expected, int) else expected
    assert (reply.text, reply.tries, reply.failed) == (expected, 1, [])
    assert (reply.token_ids, reply.finish_reason) == (TOKENIZER.encode(expected), "stop")


@pytest.mark.parametrize(
    ("require", "text", "expected"),
    [
        ("ends:Bye!", ANSWER, "Ferns like shade. Bye!"),
        (
            "json",
            '{"ferns": ["shade", "water"], "more": "of this"}',
            '{"ferns": ["shade", "water"]}',
        ),
    ],
)
def test_a_reply_that_the_limit_cuts_has_room_for_its_end(require, text, expected):
    reply = reply_to(require, text, max_new_tokens=38)
    assert (reply.text, reply.tries, reply.finish_reason) == (expected, 1, "length")


def test_a_first_sentence_that_is_too_long_ends_where_the_model_would_end_it():
    model, text = model_that_ends(), "Ferns like shade and water and much more besides."

    def full_stop(_, args, inputs, out):
        ids = inputs["input_ids"][:, -out.logits.shape[1] :]
        out.logits[..., NAMES.index(".")] += 50 * (ids == NAMES.index("r")) - 25

    model.register_forward_hook(full_stop, with_kwargs=True)
    options = {"require": "words<7", "logits_processor": saying(text), "do_sample": False}
    (reply,) = generate(model, TOKENIZER, [CHAT], **options)
    assert (reply.text, reply.tries) == ("Ferns like shade and water.", 1)


@LOOPS
@pytest.mark.parametrize(
    "require",
    [
        "contains:Greenacre",
        lambda reply: "Greenacre" in reply,
        Check("contains:Greenacre", rule="Greenacre, which the prompt words otherwise."),
        Check(lambda reply: "Greenacre" in reply, rule="Name the shop, Greenacre"),
    ],
)
def test_a_reminder_rescues_a_reply_and_stays_out_of_the_chat(require, loop):
    options = {"logits_processor": saying(ANSWER, reminded="Greenacre has ferns."), **loop}
    talk = Chat(
        model_that_ends(), TOKENIZER, system=RULES, require=require, do_sample=False, **options
    )
    assert "".join(talk.stream("Do ferns need shade?")) == "Greenacre has ferns."
    assert (talk.last.tries, talk.last.failed, talk.last.prompt) == (2, [], CHAT)
    assert talk.messages == chat(RULES, "Do ferns need shade?", "Greenacre has ferns.")


@pytest.mark.parametrize(
    ("require", "text", "failed"),
    [
        ("contains:zebra", ANSWER, ["contains:zebra"]),
        ("ends:Bye!", "Bye!", ["sound: it says nothing"]),
        ("json", "{}", ["sound: it says nothing"]),
        ("ends:?", ANSWER, ["ends:?"]),
        ("words<7", "Here are some tips on ferns:\n- Shade them", ["words<7"]),
        ("contains:ferns", "ferns " * 12, ["sound: it loops"]),
    ],
)
def test_a_failure_is_never_silent(require, text, failed):
    with pytest.warns(match="no try passed") as caught:
        reply = reply_to(require, text, tries=3)
    assert (reply.text, reply.failed, reply.tries, len(caught)) == (text, failed, 3, 1)
    reply = reply_to(require, text, fallback="Ask us.")
    assert (reply.text, reply.failed, reply.tries) == ("Ask us.", failed, 6)


def test_no_ending_brings_in_a_text_that_may_never_appear():
    reply = reply_to("ends:MAPLE40", ANSWER, never="maple40", tries=1, fallback="No.")
    assert reply.failed == ["ends:MAPLE40"]


def test_a_check_applies_only_when_its_condition_holds():
    check = Check("starts:Sorry.", when="contains:died")
    texts = ANSWER, "Sorry. Ferns need water."
    assert reply_to(check, *texts).text == ANSWER
    assert reply_to(check, *texts, prompt=chat(RULES, "My ferns died.")).text == texts[1]
    chats, options = [CHAT, chat(RULES, "My ferns died.")], {"max_new_tokens": 2, "settings": [{}]}
    found = compare(chat_model(), TOKENIZER, chats, checks=[check, "not:json"], **options)
    assert [[*x.checks] for x in found.runs["no steering"].replies] == [
        ["not:json"],
        ["starts:Sorry.", "not:json"],
    ]


@pytest.mark.filterwarnings("ignore:this chat template ignores")
def test_a_tool_call_is_exempt():
    call, tools = '{"name": "stock", "arguments": {}}', [{"function": {"name": "stock"}}]
    assert reply_to(["starts:Hi", "ends:Bye"], call, tools=tools).text == call
    assert (
        reply_to("ends:Bye", "Ferns are in stock.", tools=tools).text == "Ferns are in stock. Bye"
    )


def has_digits(reply):
    return sum(map(str.isdigit, reply)) >= 2


def test_a_seed_fixes_the_tries_at_any_batch_size_and_a_prompt_is_read_once():
    model, read = model_that_ends(), []
    chats = [chat(RULES * 3, f"Question {i}?") for i in range(9)]
    options = {"max_new_tokens": 10, "seed": 1, "fallback": "None."}
    plain = generate(model, TOKENIZER, chats, **options)
    require = [[has_digits]] * 8 + [None]
    alone = generate(model, TOKENIZER, chats, require=require, batch_size=1, **options)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: read.append(x[0].shape[1]))
    assert generate(model, TOKENIZER, chats, require=require, **options) == alone
    assert len({reply.tries for reply in alone}) > 2
    assert sum(width > len(RULES * 3) for width in read) == 1  # later passes read only reminders
    for ours, theirs in zip(alone, plain, strict=True):
        assert (ours == theirs) == (ours.tries == 1)
        assert ours is alone[-1] or has_digits(ours.text) != bool(ours.failed)


def test_a_greedy_call_repeats_itself():
    options = {"require": has_digits, "do_sample": False, "max_new_tokens": 6, "tries": 12}
    with warnings.catch_warnings(action="ignore"):
        first, second = (generate(chat_model(), TOKENIZER, [CHAT], **options) for _ in range(2))
    assert first == second and first[0].tries > 3


def test_a_check_that_raises_is_an_error_and_leaves_the_chat_alone():
    talk = Chat(chat_model(), TOKENIZER, system=RULES, require=lambda _: 1 / 0, max_new_tokens=3)
    with pytest.raises(ZeroDivisionError):
        talk.send("Hi")
    assert talk.messages == chat(RULES)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"require": "shorter"}, "cannot read the check"),
        ({"require": "language:klingon"}, "no language"),
        ({"require": "word<3"}, "did you mean words"),
        ({"require": [["json"], ["json"]]}, "2 values for 1 rows"),
        ({"require": "json", "tries": 0}, "tries must be"),
        ({"require": "json", "num_beams": 2}, "num_beams"),
    ],
)
def test_bad_settings_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        generate(chat_model(), TOKENIZER, [CHAT], **options)


def test_the_calls_that_cannot_try_again_refuse_it():
    for call in (steered, lambda *x, **y: steer(*x, **y).__enter__()):
        with pytest.raises(ValueError, match="require needs"):
            call(chat_model(), TOKENIZER, require="json")
    with pytest.raises(ValueError, match="no require"):
        score(chat_model(), TOKENIZER, [CHAT], "Hi", require="json")


def test_a_check_survives_json_and_a_copy():
    check = Check("words<5", "Be brief.", when="not:json")
    assert Check(**json.loads(json.dumps(check.to_json()))) == check == copy.deepcopy(check)


def test_a_try_boosts_the_broken_rule_and_suppresses_the_replies_that_broke_it():
    prompt = chat(RULES, "Moss?", "Greenacre has moss.", "Ivy?", "We have ivy.", "Ferns?")
    tries = Tries(prompt, Steering(require="contains:Greenacre"), samples=False, can_guide=True)
    upcoming, rule = iter(tries), "Name the shop, Greenacre, in each reply."
    assert next(upcoming).prompt == prompt
    tries.judge(ANSWER, None)
    second = next(upcoming)
    assert [(x.text, x.message) for x in second.steering.spans] == [(rule, None), (None, -2)]
    assert second.prompt[:-1] == prompt[:-1] and rule in second.prompt[-1]["content"]
