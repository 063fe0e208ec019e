"""Reasoning is kept apart from the answer."""

import pytest
from support.chats import chat, chat_model, dictated, letter_tokenizer, turns

from lapa2_ext import evaluate
from lapa2_ext.engine.streamer import ReplyPrinter

ANSWER, CHAT = "Captain, it will not rain.", chat("Start with Captain.", "Will it rain?")
KNOWN = [
    "<think>\nIt looks dry.\n</think>\n\n",
    "It looks dry.</think>",  # the template opened it
    "[THINK]It looks dry.[/THINK]",
    "<|channel>thought\nIt looks dry.<channel|>",
    "<|channel|>analysis<|message|>Dry.<|end|><|start|>assistant<|channel|>final<|message|>",
]
SPECIAL = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "[THINK]", "[/THINK]"]
SPECIAL += ["<hm>", "</hm>", "<tool_call>", "</tool_call>"]


def written(reply, template=None, **options):
    tokenizer, model = letter_tokenizer(template or turns()), chat_model()
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return dictated(model, tokenizer, tokenizer.encode(reply), CHAT, **options)


@pytest.mark.parametrize("reasoning", [*KNOWN, "<hm>Dry.</hm>", "Dry.</hm>", "<hm>Dry.<|user|>"])
def test_checks_judge_the_answer(reasoning):
    result = written(reasoning + ANSWER + "<|close|>")
    assert (result.reasoning, result.answer, result.text) == (reasoning, ANSWER, reasoning + ANSWER)
    record = {"text": result.text} if reasoning in KNOWN else result
    assert evaluate([result, record], checks=["starts:Captain", "never:dry"])["checks"] == 1


def test_reasoning_that_was_cut_off_has_no_answer():
    assert written("[THINK]Captain, I").answer == ""
    assert written("Captain, I", turns() + "<think>{{ '\n' }}").answer == ""
    assert evaluate(["<think>Say Captain"], checks=["contains:Captain"])["checks"] == 0


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ("Write <think>a</think> first.", "Write <think>a</think> first."),
        ("<tool_call>a</tool_call><tool_call>b</tool_call>", "ab"),
        ("<s>Yes<|close|>", "Yes"),
    ],
)
def test_other_replies_have_no_reasoning(reply, text):
    result = written(reply)
    assert (result.reasoning, result.answer) == ("", text)


@pytest.mark.parametrize("reasoning", ["", *KNOWN])
def test_the_commands_print_the_answer_apart(reasoning, capsys):
    written(reasoning + ANSWER, streamer=ReplyPrinter())
    assert capsys.readouterr().out.splitlines()[-1] == ANSWER
