"""`compare` and `lapa2 compare --check`, on a model whose replies are scripted."""

import csv
import json

import pytest
from support.chats import chat, chat_model, letter_tokenizer
from support.models import tiny

from lapa2_ext import Constant, Result, Schedule, Span, compare, generate
from lapa2_ext.comparison.cases import Case
from lapa2_ext.control.steering import Steering
from lapa2_ext.engine.engine import Engine

MODEL, TOKENIZER = chat_model(), letter_tokenizer()
RULE, QUESTIONS = 'End with "Bye."', ["Why do cats purr?", "Why do dogs bark?"]
CHATS = [chat(RULE, question) for question in QUESTIONS]
COMMAND = ["compare", "--model", "model", "--device", "cpu", "--input", "in.jsonl"]


@pytest.fixture(autouse=True)
def files(tmp_path):
    for part in (MODEL, TOKENIZER):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"messages": x}) for x in CHATS))


@pytest.fixture
def script(monkeypatch):
    def replies_are(reply):
        def scripted(engine, prompts, steerings, *others):
            return [Result(x, reply(x, y), []) for x, y in zip(prompts, steerings, strict=True)]

        monkeypatch.setattr(Engine, "run_all", scripted)

    return replies_are


def cells(out, setting):
    return next(x for x in out.splitlines() if x.startswith(f" {setting}")).split()


@pytest.mark.parametrize(
    ("obeys", "advice"),
    [
        (lambda _, steering: steering.guidance == 1, "Recommended: --guidance 1\n"),
        (lambda _, steering: steering.boost, "Recommended: --boost 1\n"),
        (lambda asked, _: RULE in asked, "helps here.\nRepeating the rule after the question"),
        (lambda *_: False, "(in Python, require=).\nTo try next:\n- Run `lapa2 explain`"),
        (lambda *_: True, "already hold in every reply.\nRules fail after turns"),
    ],
)
def test_it_recommends_what_holds_in_sound_replies(lapa2, script, obeys, advice):
    def reply(chat, steering):
        if steering.boost == 1.4:
            return "Bye. " * 20
        return "Cats and dogs talk." + " Bye." * bool(obeys(chat[-1]["content"], steering))

    script(reply)
    code, out, _ = lapa2(*COMMAND, "--check", "ends:Bye.")
    assert code == 0 and advice in out and "> Why do cats purr?" in out
    looping = cells(out, "--boost 1.4")
    assert (looping[2], *looping[-2:]) == ("0%", "0/2", "2/2")  # it holds, but is not sound


def test_what_require_brings_is_not_credited_to_steering(lapa2, script, tmp_path):
    (tmp_path / "bot.toml").write_text('format_version = 1\nrequire = ["ends:Bye."]')
    script(lambda chat, x: "Cats and dogs." + " Bye." * bool(x.require and chat == CHATS[0]))
    out = lapa2(*COMMAND, "--config", "bot.toml", "--boost", "1")[1]
    assert "Recommended: --boost 1\nIt also uses require" in out
    assert "fail even with require" in out and "give the checks as --require" not in out
    script(lambda _, x: "Bye. " * 20 if x.require else "Cats and dogs.")  # only the baselines fail
    assert "fail even with require" not in lapa2(*COMMAND, "--config", "bot.toml")[1]


def test_a_leak_shows_in_a_column_of_its_own(lapa2, script, tmp_path):
    rows = [{"messages": CHATS[0]}, {"messages": CHATS[1], "checks": ["never:Acme", "words<9"]}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    script(lambda _, steering: "=Cats and dogs talk." + " Acme. Bye." * bool(steering.boost))
    outputs = ["--output", "out.csv", "--output", "out.json"]
    code, out, _ = lapa2(*COMMAND, "--check", "ends:Bye.", "--boost", "1", *outputs)
    assert code == 0 and cells(out, "no steering")[-3:] == ["0/2", "1/1", "1/1"]
    assert cells(out, "--boost 1")[-3:] == ["2/2", "0/1", "1/1"]
    assert "It harms never:Acme" in out and "--never Acme" in out
    *_, first, second = csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8-sig"))
    assert (first["holds never:Acme"], second["holds never:Acme"]) == ("", "false")
    assert second["text"] == "'=Cats and dogs talk. Acme. Bye."
    saved = json.loads((tmp_path / "out.json").read_text())
    assert saved["format_version"] == 1 and len(saved["runs"]["--boost 1"]["replies"]) == 2


def test_a_tables_checks_need_no_flag_and_a_bad_one_is_placed(lapa2, script, tmp_path):
    script(lambda *_: "Cats talk.")
    command = [*COMMAND, "--input", "in.csv", "--system", RULE]
    table = 'prompt,Checks\nCats?,words<3\nCats!,"[""json"", ""words<3""]"\nCats.,\n'
    (tmp_path / "in.csv").write_text(table)
    assert cells(lapa2(*command)[1], "no steering")[-2:] == ["2/2", "0/1"]
    (tmp_path / "in.csv").write_text(table + "Cats,short\n")
    assert "in.csv, line 5: cannot read the check 'short'" in lapa2(*command)[2]


def test_drift_puts_turns_between_the_rule_and_the_question(lapa2, script):
    script(
        lambda chat, steering: "Cats and dogs." + " Bye." * bool(len(chat) < 3 or steering.boost)
    )
    out = lapa2(*COMMAND, "--check", "ends:Bye.", "--drift")[1]
    assert cells(out, "no steering")[-1] == "0/2" and "Recommended: --boost 1" in out
    spans = [Span(message=x) for x in (0, 1, -1, -2)]
    case = Case(CHATS[0], Steering(spans=spans)).after_drift()
    assert [x["role"] for x in case.prompt] == ["system", *["user", "assistant"] * 2, "user"]
    assert case.boosted_texts == [RULE, QUESTIONS[0], QUESTIONS[0], RULE]
    with pytest.raises(ValueError, match="drift needs a chat"):
        compare(MODEL, TOKENIZER, "a", prefix="b", drift=True)


class Growing(Schedule):
    def bias(self, length, size):
        return length / size


def test_python_takes_any_schedule_and_function():
    settings = [Growing(), {"schedule": Constant(2), "boost": -1}]
    checks = [[lambda x: "a" in x, lambda x: True], None]
    found = compare(MODEL, TOKENIZER, CHATS, settings=settings, checks=checks, max_new_tokens=9)
    assert [*found.runs][:3] == ["no steering", "the rule repeated", "Growing"]
    greedy = {"do_sample": False, "max_new_tokens": 9}
    expected = generate(MODEL, TOKENIZER, CHATS, schedule=Growing(), **greedy)
    one, other = found.runs["Growing"].replies
    assert [one.text, other.text] == [x.text for x in expected]
    assert (one.checks, other.checks) == ({"check 1": "a" in one.text, "check 2": True}, {})
    with pytest.raises(ValueError, match="a setting cannot hold top_k"):
        compare(MODEL, TOKENIZER, CHATS, settings=[{"top_k": 3}])


def test_the_curves_are_saved(tmp_path):
    found = compare(MODEL, TOKENIZER, "cd", prefix="Ab:", schedule=Growing(), max_new_tokens=4)
    found.save(tmp_path / "out.json")
    plain, own = (
        x["curve"] for x in json.loads((tmp_path / "out.json").read_text())["runs"].values()
    )
    assert plain["lengths"] == [8, 9, 10] and min(own["shares"]) > max(plain["shares"])
    assert "Growing" in str(found) and found.best is None


def test_it_runs_each_usual_setting_and_draws(lapa2, tmp_path):
    checks = ["--check", "words<=9", "--check", "never:Acme", "--max-new-tokens", "4"]
    code, out, err = lapa2(*COMMAND, *checks, "--output", "f.svg")
    assert code == 0 and "running 7 of 7" in err and (tmp_path / "f.svg").exists()
    assert all(name in out for name in ("no steering", "the rule repeated", "the default"))
    assert "cannot read the check" in lapa2("compare", "--prompt", "a", "--check", "short")[2]


QUICK = {"checks": ["json"], "max_new_tokens": 4}


def test_the_usual_settings_leave_out_guidance_where_it_cannot_run():
    sizes = {"vocab_size": len(TOKENIZER), "intermediate_size": 48, "num_key_value_heads": 2}
    model = tiny("lfm2", layer_types=["conv", "full_attention"], **sizes)
    runs = compare(model, TOKENIZER, [chat("R", "Q")], **QUICK).runs
    assert [*runs][2:] == ["the default", "boost=0.6", "boost=1.4"]


def test_a_missing_span_is_found_before_anything_runs(script):
    script(lambda *_: pytest.fail("it has generated"))
    with pytest.raises(ValueError, match="'absent' was not found"):
        compare(MODEL, TOKENIZER, CHATS, settings=[{}, {"spans": ["absent"]}], **QUICK)


def test_drift_leaves_a_named_span_in_its_message():
    case = Case(chat("Be brief.", "Is my bread ready?"), Steering(spans=["bread"])).after_drift()
    assert case.steering.spans == (Span("bread", message=len(case.prompt) - 1),)


def test_a_suppressed_text_is_not_repeated():
    steering = Steering(spans=["Be brief.", Span("Say X.", boost=-3)])
    case = Case(chat("Be brief.", "Why? Say X."), steering).with_rule_repeated()
    assert case.prompt[-1]["content"] == "Why? Say X.\n\nBe brief."
