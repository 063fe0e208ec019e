"""Tool calls and results reach the model as its template expects them, whoever has sent them."""

import json

import pytest
from support.chats import TEMPLATES, chat, chat_ids, every_role, letter_tokenizer, turns
from transformers import AutoTokenizer

from lapa2_ext import Span
from lapa2_ext.control.steering import Steering
from lapa2_ext.prompts.requests import RequestBuilder

START, ARGUMENTS = chat("Be kind.", "Any rakes?"), {"item": "rake", "new": True}


def openai(arguments, content=None):
    call = {"id": "a", "type": "function", "function": {"name": "stock", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "a", "content": "7 left"}
    return [*START, {"role": "assistant", "content": content, "tool_calls": [call]}, result]


def anthropic(result="7 left", *others):
    use = {"type": "tool_use", "id": "a", "name": "stock", "input": ARGUMENTS}
    told = {"type": "tool_result", "tool_use_id": "a", "content": result}
    return [
        *START,
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [told, *others]},
    ]


def calling(arguments):
    calls = "{% for c in m.tool_calls or [] %}{% set a = c.function.arguments %}"
    calls += "{{ c.function.name }}(" + arguments + "){% endfor %}"
    return letter_tokenizer(every_role("{{ '' + m.content }}" + calls))


def request_of(tokenizer, messages, **settings):
    return RequestBuilder(tokenizer).from_prompt(messages, Steering(**settings), "it")[0]


SENT = {
    "an object": openai(ARGUMENTS),
    "a JSON text": openai(json.dumps(ARGUMENTS)),
    "parts": anthropic(),
    "parts within parts": anthropic([{"type": "text", "text": "7 left"}]),
}
PRINTED = {
    "{{ a | tojson }}": json.dumps(ARGUMENTS),
    "{{ a }}": json.dumps(ARGUMENTS),
    "{{ '' + a }}": json.dumps(ARGUMENTS),
    "{% for k, v in a | items %}{{ k }}={{ v }};{% endfor %}": "item=rake;new=True;",
}


@pytest.mark.parametrize("template", PRINTED)
@pytest.mark.parametrize("sent", SENT)
def test_every_form_under_every_template(sent, template):
    tokenizer = calling(template)
    text = tokenizer.decode(request_of(tokenizer, SENT[sent]).ids)
    assert f"assistant\nstock({PRINTED[template]})<|close|>\n<|open|>tool\n7 left<|close|>" in text


def test_the_callers_messages_keep_their_numbers():
    tokenizer, messages = calling("{{ a }}"), anthropic("7 left", {"type": "text", "text": "So?"})
    messages += chat(None, None, "Yes.", "Bye.")
    request = request_of(tokenizer, messages, spans=[Span(message=4)], alpha=1)
    assert tokenizer.decode([request.ids[x] for x in request.spans[0].positions]) == "Yes."


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (anthropic([{"type": "image", "source": {}}]), "tool_result in message 3 holds 'image'"),
        (anthropic("7", {"type": "document", "source": {}}), "type 'document'"),
        ([*START, {"role": "assistant", "tool_calls": "stock"}], "tool_calls of message 2"),
    ],
)
def test_what_cannot_reach_the_model_is_named(messages, cause):
    with pytest.raises(ValueError, match=cause):
        request_of(calling("{{ a }}"), messages)


def test_a_template_without_calls_says_so():
    with pytest.warns(UserWarning, match="ignores tool_calls"):
        request_of(letter_tokenizer(), anthropic())


@pytest.mark.parametrize(
    "printed", ["m.content", "m.content | tojson", "m.content | tojson(indent=2)"]
)
def test_text_parts_are_never_printed_as_data(printed):
    tokenizer = letter_tokenizer(turns(words=f"m.content if m.content is string else {printed}"))
    for others in ([], [{"type": "thinking", "thinking": "Hm."}]):
        messages = chat("Be kind.", [*others, {"type": "text", "text": "Any rakes?"}])
        assert request_of(tokenizer, messages).ids == chat_ids(tokenizer, START)


TOOLS = [
    {"type": "function", "function": {"name": "time"}},
    {"name": "time", "function": {"name": "time"}, "input_schema": {"type": "object"}},
]


@pytest.mark.parametrize("tool", [None, *TOOLS])
@pytest.mark.parametrize("template", [x for x in TEMPLATES if x.startswith("tools")])
def test_tools_are_known_in_messages_and_in_tokens(template, tool):
    tokenizer, options = letter_tokenizer(TEMPLATES[template]), {"tools": tool and [tool]}
    messages = chat("No parameters.", 'Tools: [{"', "Call: namespace functions", "Tools: {")
    builder, ids = (
        RequestBuilder(tokenizer, 0, None, options),
        chat_ids(tokenizer, messages, **options),
    )
    (known,) = builder.from_prompt(messages, Steering(), "it")
    for request in (known, builder.from_tokens(ids, len(ids), Steering(), "it")):
        assert (request.spans[0].first_steered(len(ids)) == len(ids)) == bool(tool)


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS[:1]}, {"documents": [{"text": "tools"}]}])
def test_tools_under_a_public_template(options):
    tokenizer = AutoTokenizer.from_pretrained("ibm-granite/granite-4.0-350m")
    ids = chat_ids(tokenizer, chat("Be kind.", "Hi", "Ho", "Any <tools>?"), **options)
    request = RequestBuilder(tokenizer).from_tokens(ids, len(ids), Steering(), "it")
    assert (request.spans[0].first_steered(len(ids)) == len(ids)) == ("tools" in options)
