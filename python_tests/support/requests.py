"""What a request means under either engine. The test file of each engine runs all of these, with a
`client` whose server has no settings file, and a `bot` whose server has `FILE`."""

import json
import re

import openai
import pytest

from lapa2_ext import generate
from support.chats import chat

SYSTEM = "Be brief. The code is OTTER77."
FILE = f"""
system = "{SYSTEM}"
require = ["starts:Hi,", "not:regex:^$"]
never = ["q"]
tries = 2
boost = 1.5
do_sample = false
max_new_tokens = 10
"""
CHAT = chat("Rhyme. Be kind.", "Hi", "Ho", "Why?")


def ask(client, settings=None, messages=CHAT, **options):
    body = {} if settings is None else {"lapa2": settings}
    return client.chat.completions.create(
        model="tiny", messages=messages, extra_body=body, **options
    )


def greedy(client, settings=None, **options):
    return ask(client, settings, **{"temperature": 0, "max_tokens": 10} | options)


class Requests:
    """`plain` is the served model with its tokenizer, and the keywords of any heads."""

    @pytest.mark.parametrize(
        "settings",
        [
            None,
            {},
            {"boost": 2},
            {"spans": ["kind"], "alpha": 2},
            {"never": ["e", "a"]},
            {"examples": chat(None, "x?", "y!")},
        ],
        ids=str,
    )
    def test_a_reply_is_that_of_generate(self, client, plain, settings):
        *loaded, heads = plain
        keywords = (
            {"boost": 0} if settings is None else settings | ({} if "alpha" in settings else heads)
        )
        (expected,) = generate(*loaded, [CHAT], do_sample=False, max_new_tokens=10, **keywords)
        (choice,) = greedy(client, settings).choices
        assert (choice.message.content, choice.finish_reason) == (
            expected.text,
            expected.finish_reason,
        )
        chunks = greedy(client, settings, stream=True)
        assert "".join(x.choices[0].delta.content or "" for x in chunks) == expected.text

    @pytest.mark.parametrize(
        ("settings", "cause"),
        [
            ({"bost": 1}, "did you mean boost"),
            ({"spans": ["absent"]}, "was not found"),
            ({"heads": "/some/file"}, "the server's"),
            ({"require": "json", "tries": 9}, "up to 8 tries"),
            ({"require": ["json"] * 17}, "up to 16 checks"),
            ([], "must be an object"),
        ],
    )
    def test_bad_settings_get_their_cause(self, client, settings, cause):
        with pytest.raises(openai.BadRequestError, match=cause):
            greedy(client, settings)

    def test_require_leaves_a_passing_reply_and_tries_again_after_another(self, client):
        text = greedy(client, {}).choices[0].message.content
        (passing,) = greedy(client, {"require": ["not:contains:zebra"]}).choices
        assert (passing.message.content, passing.lapa2) == (text, {"failed": [], "tries": 1})
        (choice,) = greedy(client, {"require": f"not:regex:{re.escape(text.strip())}"}).choices
        assert choice.message.content != text and choice.lapa2["tries"] > 1

    def test_require_enforces_an_opening_a_case_and_json(self, client):
        (choice,) = greedy(client, {"require": ["starts:Hi,", "uppercase"], "tries": 1}).choices
        assert choice.message.content.startswith("HI,") and choice.message.content.isupper()
        (choice,) = greedy(client, {"require": "json", "tries": 1}).choices
        assert isinstance(json.loads(choice.message.content), dict | list)

    def test_a_stream_under_require_holds_only_the_reply_that_is_kept(self, client):
        settings = {"require": [{"test": "contains:zebra"}], "tries": 2, "fallback": "No."}
        *chunks, last = greedy(
            client, settings, stream=True, stream_options={"include_usage": True}
        )
        assert (
            "".join(x.choices[0].delta.content for x in chunks) == "No." and last.usage.total_tokens
        )
        assert "contains:zebra" in chunks[-1].choices[0].lapa2["failed"]

    def test_the_file_applies_to_every_request(self, bot):
        question = chat(None, "Why?")
        own, given = (ask(bot, None, x) for x in (question, chat(SYSTEM, "Why?")))
        assert own.choices[0].message == given.choices[0].message
        assert own.usage.prompt_tokens == given.usage.prompt_tokens > len(SYSTEM)
        texts = [x.choices[0].message.content for x in (own, ask(bot), ask(bot, {"boost": 0}))]
        texts.append(bot.completions.create(model="tiny", prompt="So").choices[0].text)
        assert [(text[:3], text[10:]) for text in texts] == [("Hi,", "")] * 4

    def test_a_client_adds_to_the_checks_and_takes_nothing_away(self, bot):
        settings = {"require": ["contains:zebra", "ends:q"], "never": [], "tries": 1}
        (choice,) = ask(bot, settings).choices
        assert (
            choice.message.content.startswith("Hi,") and "q" not in choice.message.content.lower()
        )
        assert (
            choice.lapa2["failed"][:2] == ["contains:zebra", "ends:q"]
            and choice.lapa2["tries"] == 2
        )

    def test_an_error_does_not_quote_the_files_system_message(self, bot):
        with pytest.raises(openai.BadRequestError, match="was not found") as caught:
            ask(bot, {"spans": ["The code is X"]}, chat(None, "Why?"))
        assert "OTTER" not in str(caught.value)
