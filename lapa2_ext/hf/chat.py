"""From a user's texts and messages to tokens. The name of a special token in them stays text.

A chat is rendered twice: as it is, and with marks around each message's words. The marks tell where
those words lie, whatever the template, its options and the tools add.
"""

import copy
import functools
import itertools
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from lapa2_ext.control.messages import Messages
from lapa2_ext.hf.locator import Locator, Message, common_end, common_start, decode, encode

# Digits and punctuation survive whatever a template does to a text: JSON, repr, upper case.
_OPEN, _CLOSE, _TYPED = "<", ">", "="
_MARK = re.compile(r"@735102([<>=])(\d*)@")


def render(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, options: Mapping[str, Any]
) -> str:
    """The text of a chat, up to where the reply starts."""
    if not (tokenizer.chat_template or options.get("chat_template")):
        raise ValueError("the tokenizer has no chat template, so no messages; use a prefix")
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
    except (jinja2.TemplateError, TypeError) as error:
        what = "a system message" if "system" in str(error).lower() else "these messages"
        raise ValueError(f"the chat template refuses {what}: {error}") from error


def special_names(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
    added = getattr(tokenizer, "added_tokens_decoder", {}).values()
    names = {*tokenizer.all_special_tokens, *(token.content for token in added if token.special)}
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any]) -> None:
        """`options` are the chat template's."""
        self._tokenizer, self._options = tokenizer, options
        self._special = special_names(tokenizer)

    def text(self, text: str) -> list[int]:
        return encode(self._splitter if self._special.search(text) else self._tokenizer, text)

    def chat(self, messages: Messages, name: str) -> tuple[list[int], Locator | None]:
        """The tokens, and their locator unless the marks changed what the template wrote."""
        text = render(self._tokenizer, messages, self._options)
        marked = [self._with_marks(number, message) for number, message in enumerate(messages)]
        data = {x: self._with_typed(self._options.get(x)) for x in ("tools", "documents")}
        pieces = _MARK.split(render(self._tokenizer, marked, {**self._options, **data}))
        texts, marks = pieces[::3], [*zip(pieces[1::3], pieces[2::3], strict=True)]
        # White space is left out of the count, because a mark keeps a template from trimming it.
        visible, squeezed = _visible(text), _squeezed(text)
        if _squeezed("".join(texts)) != squeezed:
            if _TYPED in pieces[1::3]:
                raise ValueError("this chat template cannot keep a special token's name as text")
            return self._encoded(text, ()), None
        counts = [*itertools.accumulate(len(_squeezed(piece)) for piece in texts)]
        typed = {visible[n] for n, mark in zip(counts, marks, strict=False) if mark[0] == _TYPED}
        ids = self._encoded(text, typed)

        locator = Locator(self._tokenizer, ids, name)
        parts = _parts(messages, marks, counts, squeezed)
        locator.messages = _located(messages, self._moved(parts, text, locator.text), locator.text)
        return ids, locator

    @functools.cached_property
    def _splitter(self) -> PreTrainedTokenizerBase:
        """A copy, because the setting is state that other threads would meet."""
        splitter = copy.deepcopy(self._tokenizer)
        splitter.split_special_tokens = True
        return splitter

    def _with_marks(self, number: int, given: dict[str, Any]) -> dict[str, Any]:
        message: dict[str, Any] = self._with_typed(given)
        if isinstance(content := message.get("content"), str) and content.strip():
            lead, words, tail = content.partition(content.strip())
            message["content"] = lead + _mark(_OPEN, number) + words + _mark(_CLOSE, number) + tail
        return message

    def _with_typed(self, value: Any) -> Any:
        """A copy with a mark before each name of a special token."""
        if isinstance(value, str):
            return self._special.sub(lambda name: _mark(_TYPED, "") + name[0], value)
        if isinstance(value, Mapping):
            return {self._with_typed(key): self._with_typed(x) for key, x in value.items()}
        return [*map(self._with_typed, value)] if isinstance(value, list | tuple) else value

    def _encoded(self, text: str, typed: Collection[int]) -> list[int]:
        """Only a stretch between two of the template's tokens that holds a typed name is encoded
        apart, because some tokenizers put a space before each text."""
        own = [x.span() for x in self._special.finditer(text) if x.start() not in typed]
        ids, done = [], 0
        for (_, start), (stop, _) in itertools.pairwise([(0, 0), *own, (len(text), 0)]):
            if self._special.search(text, start, stop):
                ids += encode(self._tokenizer, text[done:start]) + self.text(text[start:stop])
                done = stop
        return ids + encode(self._tokenizer, text[done:])

    def _moved(
        self, parts: list[tuple[int, int]], text: str, decoded: str
    ) -> list[tuple[int, int]]:
        """From counts of visible characters in `text` to those in what its tokens decode to."""
        if _squeezed(text) == _squeezed(decoded):
            return parts
        edges, visible = sorted({0, *itertools.chain(*parts)}), _visible(text)
        pieces = (text[visible[a] : visible[b]] for a, b in itertools.pairwise(edges))
        read = (decode(self._tokenizer, encode(self._tokenizer, piece)) for piece in pieces)
        counts = itertools.accumulate((len(_squeezed(piece)) for piece in read), initial=0)
        new = dict(zip(edges, counts, strict=True))
        return [(new[start], new[stop]) for start, stop in parts]


class Marks:
    """The same marks for a chat that others render. They are random, so no user can type one."""

    def __init__(self) -> None:
        self._lead = f"@{secrets.randbelow(10**12)}"

    def around(self, messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """A content may be a text, or a list of parts that each have one."""
        marked = []
        for number, message in enumerate(messages):
            content: Any = message.get("content")
            is_list = isinstance(content, list)
            parts = [dict(x) for x in content] if is_list else [{"text": content}]
            if worded := [x for x in parts if isinstance(x["text"], str) and x["text"].strip()]:
                lead, words, tail = worded[0]["text"].partition(worded[0]["text"].strip())
                worded[0]["text"] = f"{lead}{self._lead}{_OPEN}{number}@{words}{tail}"
                lead, words, tail = worded[-1]["text"].partition(worded[-1]["text"].strip())
                worded[-1]["text"] = f"{lead}{words}{self._lead}{_CLOSE}{number}@{tail}"
            marked.append({**message, "content": parts if is_list else parts[0]["text"]})
        return marked

    def found(self, messages: Messages, marked: str, text: str) -> list[Message]:
        """Where the messages lie in `text`. `marked` is the same with the marks."""
        pieces = re.split(rf"{self._lead}([<>])(\d+)@", marked)
        texts, marks = pieces[::3], [*zip(pieces[1::3], pieces[2::3], strict=True)]
        if _squeezed("".join(texts)) != _squeezed(text):
            raise ValueError(
                "the messages cannot be found in the prompt: it was cut short, or the chat "
                "template rewrites them"
            )
        counts = [*itertools.accumulate(len(_squeezed(piece)) for piece in texts)]
        return _located(messages, _parts(messages, marks, counts, _squeezed(text)), text)


def _parts(
    messages: Messages, marks: Sequence[tuple[str, str]], counts: Sequence[int], squeezed: str
) -> list[tuple[int, int]]:
    """Each message's words, in visible characters. `counts` has those that precede each mark."""
    edges: dict[tuple[str, str], int] = {}
    for mark, count in zip(marks, counts, strict=False):
        edges.setdefault(mark, count)
    return [_words(str(n), x, edges, squeezed) for n, x in enumerate(messages)]


def _located(messages: Messages, parts: Sequence[tuple[int, int]], text: str) -> list[Message]:
    visible, found = _visible(text), []
    for message, (start, stop) in zip(messages, parts, strict=True):
        own = visible[start : min(stop, len(visible) - 1)]
        found.append(Message(message["role"], range(own[0], own[-1] + 1) if own else range(0)))
    return found


def _words(
    number: str, message: dict[str, Any], edges: dict[tuple[str, str], int], text: str
) -> tuple[int, int]:
    """A template may keep only one end of a message, as when it drops a reply's reasoning."""
    start, stop = edges.get((_OPEN, number)), edges.get((_CLOSE, number))
    words = _squeezed(str(message.get("content")))
    if start is None:
        stop = stop or 0
        return stop - len(common_end(words, text[:stop])), stop
    return start, start + len(common_start(words, text[start:])) if stop is None else stop


def _mark(kind: str, number: object) -> str:
    return f"@735102{kind}{number}@"


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _visible(text: str) -> list[int]:
    """Where each character lies that is not white space, and then the text's end."""
    return [*(at for at, character in enumerate(text) if not character.isspace()), len(text)]
