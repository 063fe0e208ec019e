"""What a chat template writes between messages, learnt by rendering chats of placeholders.

`steer` sees only token ids, so it knows neither the tools nor the options that a chat was rendered
with. The probes therefore try every option that the template reads, and put a wildcard wherever a
value of the caller's would stand.
"""

import datetime
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import jinja2
import jinja2.meta
from jinja2 import nodes
from transformers import PreTrainedTokenizerBase

from lapa2_ext.control.messages import Messages, with_parts
from lapa2_ext.prompts.chat import render
from lapa2_ext.prompts.locator import common_end, common_start

# Wildcards: for one line; for any text; and for a list whose items all end as the list does.
LINE, BLOCK, ITEMS = "LaPA2Line", "LaPA2Block", "LaPA2Items"  # a call's id needs nine characters

_WORDS = re.compile("LaPA2(system|developer|user|assistant|tool).*?Words", re.DOTALL | re.I)
_CHATS = (
    "system user",
    "system user assistant user",
    "user assistant user",
    "user assistant tool tool assistant user",
    "user call tool assistant user",
    "user call tool",
    "user assistant system user",
    "developer user",
    "system developer user",
    "system system user",
)
_MOST_SETTINGS = 200
_IN_SYSTEM = "a flag in the system message"
_NOT_OPTIONS = re.compile(r"messages|tools|documents|add_generation_prompt|strftime_now|\w+_token")


def _tool(name: str, description: str, **parameters: Any) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


# Lists with as little in common as can be: what they all give is the template's own text.
_X = {"x": {"type": "string", "description": "x"}}
_REVERSED = {"parameters": {"properties": {}, "type": "object"}, "description": "b", "name": "b"}
_DATA: dict[str, list[Any]] = {
    "tools": [
        [_tool("a", "a", type="object", properties=_X, required=["x"])],
        [_tool("c", "c", type="object", properties=_X)],
        [{"function": _REVERSED, "type": "function"}] * 2,
    ],
    "documents": [[{"title": x, "text": x}] for x in "ac"] + [[{"text": "b", "title": "b"}] * 2],
}

Settings = dict[str, Any]


def probes(tokenizer: PreTrainedTokenizerBase) -> Iterator[list[str]]:
    """Renderings as [the template's text, a role, text, a role, ..., text], the plainest first."""
    choices = _choices(tokenizer)
    sizes = range(len(choices) + 1)
    names = itertools.chain.from_iterable(itertools.combinations(choices, n) for n in sizes)
    settings = (
        dict(zip(some, values, strict=True))
        for some in names
        for values in itertools.product(*(choices[name] for name in some))
    )
    calls = (x for tree in template_trees(tokenizer) for x in tree.find_all(nodes.Call))
    clocks = [x for x in calls if getattr(x.node, "name", None) == "strftime_now"]
    formats = sorted({x.value for call in clocks for x in call.find_all(nodes.Const)}, key=len)
    for setting, roles in itertools.product(itertools.islice(settings, _MOST_SETTINGS), _CHATS):
        pieces = _probe(tokenizer, roles, setting)
        for form in reversed(formats):  # a chat may have been rendered on another day
            pieces = [x.replace(datetime.datetime.now().strftime(form), LINE) for x in pieces]
        # A template that ignores calls writes an empty reply, which would pass for a marker.
        if pieces and ("call" not in roles or len(pieces[1::2]) == len(roles.split())):
            yield pieces


def tool_markers(tokenizer: PreTrainedTokenizerBase) -> set[str]:
    """The template's own words that come with any list of tools, under each of its options."""
    found = set()
    choices = {x: y for x, y in _choices(tokenizer).items() if x != "tools"}
    settings: list[Settings] = [{}, *({x: value} for x, y in choices.items() for value in y)]
    for setting, roles in itertools.product(settings, _CHATS[1:3]):
        plain, armed = (_probe(tokenizer, roles, setting | x) for x in ({}, {"tools": True}))
        without = "".join(plain)
        pieces = re.split(f"{LINE}|{BLOCK}|{ITEMS}", BLOCK.join(armed[::2]))
        lines = (line.strip() for piece in pieces for line in piece.splitlines())
        if added := [x for x in lines if x not in without and re.search(r"\w", x)]:
            found.add(max(added, key=len))
    return found


def chat_of(roles: str, flag: str = "") -> Messages:
    def message(role: str) -> dict[str, Any]:
        if role == "call":
            function = {"name": LINE, "arguments": "LaPA2assistantWords"}
            call = {"id": LINE, "type": "function", "function": function}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        fields = {"name": LINE, "tool_call_id": LINE} if role == "tool" else {}
        return {"role": role, "content": f"LaPA2{role}{flag * (role == 'system')}Words", **fields}

    return [*map(message, roles.split())]


def rendered(tokenizer: PreTrainedTokenizerBase, messages: Messages, options: Settings) -> str:
    """With the contents as parts, if the template takes nothing else."""
    text = render(tokenizer, messages, options)
    return text if _WORDS.search(text) else render(tokenizer, with_parts(messages), options)


def template_trees(tokenizer: PreTrainedTokenizerBase) -> list[nodes.Template]:
    source = tokenizer.chat_template or {}
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    return [  # the tag `generation` is transformers' own
        environment.parse(re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", text))
        for text in (source.values() if isinstance(source, dict) else [source])
    ]


def option_names(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The variables that a caller can set."""
    found = set().union(*map(jinja2.meta.find_undeclared_variables, template_trees(tokenizer)))
    return sorted(name for name in found if not _NOT_OPTIONS.fullmatch(name))


def _choices(tokenizer: PreTrainedTokenizerBase) -> dict[str, list[Any]]:
    """For each option, one value for each way in which it changes the text."""
    tried: dict[str, list[Any]] = {name: [True] for name in _DATA} | {_IN_SYSTEM: []}
    tried |= {name: [LINE, [BLOCK], True, False] for name in option_names(tokenizer)}
    for test in (x for tree in template_trees(tokenizer) for x in tree.find_all(nodes.Compare)):
        constants = [x.value for x in test.find_all(nodes.Const) if isinstance(x.value, str)]
        if isinstance(test.expr, nodes.Const):  # as in: '/no_think' in system
            tried[_IN_SYSTEM] += constants
        elif isinstance(test.expr, nodes.Name) and test.expr.name in tried.keys() - _DATA.keys():
            tried[test.expr.name] += constants

    def effect(setting: Settings, roles: str) -> str:
        return repr([_probe(tokenizer, roles, base | setting) for base in ({}, {"tools": True})])

    choices: dict[str, list[Any]] = {}
    plain = [effect({}, roles) for roles in _CHATS[1:3]]
    for name, values in tried.items():
        seen = [plain]
        for value in values:
            found = [effect({name: value}, roles) for roles in _CHATS[1:3]]
            # A wildcard for the default system message alone would match every real one.
            if found not in seen and not (
                found[0] == plain[0] and LINE in found[1] and value == LINE
            ):
                seen.append(found)
                choices.setdefault(name, []).append(value)
    return choices


def _probe(tokenizer: PreTrainedTokenizerBase, roles: str, setting: Settings) -> list[str]:
    """Nothing, if the template cannot render it."""
    options = dict(setting)
    messages, data = chat_of(roles, options.pop(_IN_SYSTEM, "")), _DATA.keys() & setting.keys()
    try:
        versions = [
            _WORDS.split(rendered(tokenizer, messages, options | {x: _DATA[x][i] for x in data}))
            for i in range(3 if data else 1)
        ]
        return [_common(texts) for texts in zip(*versions, strict=True)]
    except (ValueError, LookupError, AttributeError, ArithmeticError):
        return []


def _common(texts: tuple[str, ...]) -> str:
    """With a wildcard for the part in which they differ. The last of them lists two items."""
    if len(set(texts)) == 1:
        return texts[0]
    head = functools.reduce(common_start, texts)
    tail = functools.reduce(common_end, (text[len(head) :] for text in texts))
    return head + (ITEMS if tail and tail in texts[-1][len(head) : -len(tail)] else BLOCK) + tail
