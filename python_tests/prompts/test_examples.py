"""`examples=` are turns after the system message, and a part of the rule."""

import json

import pytest
import torch
from support.chats import NAMES, chat, chat_ids, letter_tokenizer
from support.models import tiny
from support.rules import default_log_p, layout_of

from lapa2_ext import Span, compare, explain, generate, score

MODEL = tiny("llama", vocab_size=len(NAMES), num_hidden_layers=4, max_position_embeddings=512)
TOKENIZER, OPTIONS = letter_tokenizer(), {"max_new_tokens": 6, "do_sample": False}
EXAMPLES = chat(None, "x?", "y!", "GH?", "B")
CHAT = chat("A", "CD", "EF", "GH")
JOINED = [CHAT[0], *EXAMPLES, *CHAT[1:]]


def texts(prompts, **settings):
    return [x.text for x in generate(MODEL, TOKENIZER, prompts, **OPTIONS, **settings)]


def test_unsteered_they_are_plain_turns_and_each_row_has_its_own():
    assert texts([CHAT, CHAT], examples=[EXAMPLES, None], boost=0) == texts([JOINED, CHAT], boost=0)
    assert texts("Hi", system="A", examples=EXAMPLES) == texts([chat("A", "Hi")], examples=EXAMPLES)
    assert generate(MODEL, TOKENIZER, [CHAT], examples=EXAMPLES, **OPTIONS)[0].prompt == CHAT


def test_they_are_steered_as_the_rule_and_not_as_history():
    examples = chat(None, "x?", "y!", "z?", "B")
    prompt = chat_ids(TOKENIZER, [CHAT[0], *examples, *CHAT[1:]])
    (found,) = score(MODEL, TOKENIZER, [CHAT], "abc", examples=examples)
    layout, first = layout_of(prompt, 1), prompt.index(NAMES.index("x"))
    rules = [layout.rules[0][:1], range(first, layout.rules[0].stop)]
    expected = default_log_p(MODEL, prompt, found.token_ids, layout._replace(rules=rules))
    assert found.token_logprobs == pytest.approx(
        expected.gather(1, torch.tensor(found.token_ids)[:, None])[:, 0].tolist(), abs=2e-4
    )


@pytest.mark.parametrize("span", ["GH", Span(message=3)])
def test_a_span_names_the_chats_own_messages(span):
    found = explain(MODEL, TOKENIZER, CHAT, reply="a", examples=EXAMPLES, spans=[span])
    roles = ["system", *["example"] * 4, "user", "assistant", "span"]
    assert [part.role for part in found.parts] == roles


def test_every_run_of_a_comparison_has_them():
    options = {"checks": ["json"], "settings": [{}], "max_new_tokens": 6}
    runs = compare(MODEL, TOKENIZER, [CHAT], examples=EXAMPLES, **options).runs
    assert [runs["no steering"].replies[0].text] == texts([JOINED], boost=0)
    assert [runs["the default"].replies[0].text] == texts([CHAT], examples=EXAMPLES)


@pytest.mark.parametrize(
    ("examples", "cause"),
    [
        ("Hi", "examples must be a list of messages"),
        (["Hi", "Ho"], "in examples, message 0 must have a role"),
        (CHAT[:3], "cannot hold a system message"),
        (EXAMPLES[:3], "end with an assistant's"),
    ],
)
def test_bad_ones_are_named(examples, cause):
    with pytest.raises(ValueError, match=cause):
        texts([CHAT], examples=examples)


FILES = {
    "list.json": json.dumps(EXAMPLES, indent=1),
    "chat.json": json.dumps({"messages": EXAMPLES}),
    "lines.jsonl": "\n".join(map(json.dumps, EXAMPLES)),
    "table.csv": "Role;Content\r\n" + "".join("{role};{content}\r\n".format(**x) for x in EXAMPLES),
}


@pytest.mark.parametrize("name", [*FILES, "the row's own"])
def test_the_command(name, lapa2, tmp_path):
    for part in (MODEL, TOKENIZER):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / name).write_text(FILES.get(name, ""))
    row = {"messages": CHAT} | ({} if name in FILES else {"examples": EXAMPLES})
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    flags = ["--model", "model", "--input", "in.jsonl", "--greedy", "--max-new-tokens", "6"]
    line = json.loads(lapa2("generate", *flags, *["--examples", name] * (name in FILES))[1])
    assert ([line["text"]], line["examples"]) == (texts([CHAT], examples=EXAMPLES), EXAMPLES)
