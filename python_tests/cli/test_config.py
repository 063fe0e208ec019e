"""The settings file, in Python and in the commands."""

import io
import json
from pathlib import Path

import pytest
from support.chats import chat, chat_model, letter_tokenizer

from lapa2_ext import Chat, HeadFloor, PreAdd, Span, compare, generate, load_config

MODEL, TOKENIZER = chat_model(), letter_tokenizer()
FILE = """model = "model"
system = "Rhyme. Be brief."
spans = [{ text = "Rhyme.", boost = 2 }]
examples = "turns.csv"
never = ["e"]
do_sample = false
max_new_tokens = 9
repetition_penalty = 1.5
"""
SETTINGS = {"system": "Rhyme. Be brief.", "spans": [Span("Rhyme.", boost=2)], "never": "e"}
SETTINGS |= {"examples": chat(None, "x?", "y!"), "do_sample": False, "max_new_tokens": 9}
SETTINGS |= {"repetition_penalty": 1.5}


@pytest.fixture
def file(tmp_path):
    """In a folder that is not the current one."""
    for part in (MODEL, TOKENIZER):
        part.save_pretrained(tmp_path / "bot/model")
    (tmp_path / "bot/turns.csv").write_text("role,content\nUser ,x?\nassistant,y!\n")
    (path := tmp_path / "bot/bot.toml").write_text(FILE)
    return path


def text_under(**changes):
    return generate(MODEL, TOKENIZER, "Hi", **SETTINGS | changes)[0].text


def test_version_1_opens():
    settings = load_config(Path(__file__).parents[1] / "data/settings_v1.toml")
    assert settings.keys() == {"system", "require", "never"}
    assert Chat(MODEL, TOKENIZER, **settings).send("Hi", fallback="No.", tries=1).tries == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_calls_take_it(file, encoding):
    file.write_text(FILE, encoding, newline="\r\n")
    assert generate(MODEL, TOKENIZER, "Hi", **load_config(file))[0].text == text_under()
    assert Chat(MODEL, TOKENIZER, **load_config(file)).send("Hi").text == text_under()


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ([], {}),
        (["--boost", "0", "--never", "x"], {"boost": 0, "never": "x"}),
        (["--span", "brief", "--max-new-tokens", "256"], {"spans": "brief", "max_new_tokens": 256}),
        (["--temperature", "2", "--seed", "1"], {"do_sample": True, "temperature": 2.0, "seed": 1}),
    ],
    ids=str,
)
def test_a_flag_beats_it(lapa2, file, monkeypatch, flags, changes):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    for command in (["generate", "--prompt", "Hi"], ["chat"]):
        code, out, _ = lapa2(*command, "--config", str(file), *flags)
        assert (code, out) == (0, f"{text_under(**changes)}\n")


def test_explain_takes_it_and_a_job_records_it(lapa2, file, tmp_path):
    given = ["--config", str(file), "--prompt", "Hi"]
    assert not lapa2("explain", *given, "--output", "why.json")[0]
    assert json.loads((tmp_path / "why.json").read_text())["reply"] == text_under()
    assert not lapa2("generate", *given, "--output", "out.jsonl")[0]
    file.write_text(FILE.replace("1.5", "1.6"))
    assert "options" in lapa2("generate", *given, "--output", "out.jsonl", "--resume")[2]


def test_a_method_is_data(lapa2, file):
    file.write_text('model = "model"\nmethod = { name = "PreAdd", prefix = "Sad:" }\nseed = 2')
    (expected,) = generate(MODEL, TOKENIZER, "Hi", method=PreAdd("Sad:"), seed=2)
    assert load_config(file)["method"] == PreAdd("Sad:")
    assert lapa2("generate", "--config", str(file), "--prompt", "Hi")[1] == f"Hi{expected.text}\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("temprature = 1", "did you mean temperature"),
        ('schedule = "Headfloor"', "did you mean HeadFloor"),
        ('require = ["word<3"]', "did you mean words"),
        ('require = [{ test = "json", rul = "x" }]', "did you mean rule"),
        ('max_new_tokens = "9"', "must be a whole number"),
        ("boost = [1, 2]", "finite number"),
        ("system = “Hi”", "not valid TOML.*line 1"),
        ("", "no setting"),
        ("format_version = 2", "this release reads 1"),
        ('custom_generate = "some/repo"', "no setting"),
        ('chat_template_kwargs = { chat_template = "{{ 1 }}" }', "without a chat_template"),
    ],
)
def test_a_mistake_gets_its_cause(file, text, cause):
    file.write_text(text, "utf-8")
    with pytest.raises(ValueError, match=f"bot.toml: .*{cause}"):
        load_config(file)


def test_what_wins_a_comparison_gives_its_replies_again(lapa2, file, tmp_path):
    chats, schedule = [chat("Rhyme.", x) for x in ("Hi", "Ho")], HeadFloor(0.9, 3, prefill=True)
    wanted = [
        x.text
        for x in generate(
            MODEL, TOKENIZER, chats, schedule=schedule, never="e", do_sample=False, max_new_tokens=9
        )
    ]
    options = {"settings": [{"boost": 0.1}, schedule], "never": "e", "max_new_tokens": 9}
    found = compare(
        MODEL, TOKENIZER, chats, checks=lambda x: x in map(str.strip, wanted), **options
    )
    found.save(tmp_path / "best.toml")
    for settings in (found.best_settings, load_config(tmp_path / "best.toml")):
        assert [x.text for x in generate(MODEL, TOKENIZER, chats, **settings)] == wanted

    check = f"contains:{text_under(boost=3).strip()}"
    command = ["compare", "--config", str(file), "--prompt", "Hi", "--check", check]
    assert not lapa2(*command, "--boost", "0.1", "--boost", "3", "--output", "bot/new.toml")[0]
    assert 'model = "model"' in (tmp_path / "bot/new.toml").read_text()
    assert (
        lapa2("generate", "--config", "bot/new.toml", "--prompt", "Hi")[1]
        == f"{text_under(boost=3)}\n"
    )
