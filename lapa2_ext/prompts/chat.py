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
from lapa2_ext.prompts.locator import Locator, Message, common_end, common_start, decode, encode

_OPEN, _CLOSE, _TYPED = "<", ">", "="
_Places = list[tuple[str, int, int]]  # a mark's kind, its number, and the characters before it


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


class Marks:
    """Marks around each message's words. They are random, so no user can type one."""

    def __init__(self) -> None:
        # Digits and punctuation survive whatever a template does to a text: JSON, repr, upper case.
        self._lead = f"@{secrets.randbelow(10**12)}"

    def mark(self, kind: str, number: int = 0) -> str:
        return f"{self._lead}{kind}{number}@"

    def around(self, messages: Sequence[Mapping[str, Any]]) -> Messages:
        """A content may be a text, or a list of parts that each have one."""
        marked = copy.deepcopy([*map(dict, messages)])
        for number, message in enumerate(marked):
            is_list = isinstance(message.get("content"), list)
            parts, key = (message["content"], "text") if is_list else ([message], "content")
            if worded := [x for x in parts if _has_words(x, key)]:
                lead, words, tail = worded[0][key].partition(worded[0][key].strip())
                worded[0][key] = lead + self.mark(_OPEN, number) + words + tail
                lead, words, tail = worded[-1][key].partition(worded[-1][key].strip())
                worded[-1][key] = lead + words + self.mark(_CLOSE, number) + tail
        return marked

    def places(self, marked: str, text: str) -> _Places | None:
        """None unless `marked` is `text` with marks. White space is not counted, because a mark
        keeps a template from trimming it."""
        pieces = re.split(rf"{self._lead}([<>=])(\d+)@", marked)
        if _squeezed("".join(pieces[::3])) != _squeezed(text):
            return None
        counts = itertools.accumulate(len(_squeezed(piece)) for piece in pieces[::3])
        return [*zip(pieces[1::3], map(int, pieces[2::3]), counts, strict=False)]

    def found(self, messages: Messages, marked: str, text: str) -> list[Message]:
        """Where the messages lie in a `text` that others have rendered."""
        if (places := self.places(marked, text)) is None:
            raise ValueError(
                "the messages cannot be found in the prompt: it was cut short, or the chat "
                "template rewrites them"
            )
        return _located(messages, _parts(messages, places, text), text)


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any]) -> None:
        """`options` are the chat template's."""
        self._tokenizer, self._options = tokenizer, options
        self._special, self._marks = special_names(tokenizer), Marks()

    def text(self, text: str) -> list[int]:
        return encode(self._splitter if self._special.search(text) else self._tokenizer, text)

    def chat(self, messages: Messages, name: str) -> tuple[list[int], Locator | None]:
        """The tokens, and their locator unless the marks changed what the template wrote."""
        text = render(self._tokenizer, messages, self._options)
        with_marks = self._marks.around(self._with_typed(messages))
        data = {x: self._with_typed(self._options.get(x)) for x in ("tools", "documents")}
        marked = render(self._tokenizer, with_marks, {**self._options, **data})
        if (places := self._marks.places(marked, text)) is None:
            if self._marks.mark(_TYPED) in marked:
                raise ValueError("this chat template cannot keep a special token's name as text")
            return self._encoded(text, ()), None
        visible = _visible(text)
        ids = self._encoded(text, {visible[count] for kind, _, count in places if kind == _TYPED})

        locator = Locator(self._tokenizer, ids, name)
        parts = self._moved(_parts(messages, places, text), text, locator.text)
        locator.messages = _located(messages, parts, locator.text)
        return ids, locator

    @functools.cached_property
    def _splitter(self) -> PreTrainedTokenizerBase:
        """A copy, because the setting is state that other threads would meet."""
        splitter = copy.deepcopy(self._tokenizer)
        splitter.split_special_tokens = True
        return splitter

    def _with_typed(self, value: Any) -> Any:
        """A copy with a mark before each name of a special token."""
        if isinstance(value, str):
            return self._special.sub(lambda name: self._marks.mark(_TYPED) + name[0], value)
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


def _has_words(part: object, key: str) -> bool:
    return isinstance(part, dict) and isinstance(part.get(key), str) and bool(part[key].strip())


def _parts(messages: Messages, places: _Places, text: str) -> list[tuple[int, int]]:
    """Each message's words, in visible characters."""
    firsts, squeezed = {(kind, n): count for kind, n, count in reversed(places)}, _squeezed(text)
    return [
        _words(message, firsts.get((_OPEN, n)), firsts.get((_CLOSE, n)), squeezed)
        for n, message in enumerate(messages)
    ]


def _located(messages: Messages, parts: Sequence[tuple[int, int]], text: str) -> list[Message]:
    visible, found = _visible(text), []
    for message, (start, stop) in zip(messages, parts, strict=True):
        own = visible[start : min(stop, len(visible) - 1)]
        found.append(Message(message["role"], range(own[0], own[-1] + 1) if own else range(0)))
    return found


def _words(
    message: dict[str, Any], start: int | None, stop: int | None, text: str
) -> tuple[int, int]:
    """A template may keep only one end of a message, as when it drops a reply's reasoning."""
    words = _squeezed(str(message.get("content")))
    if start is None:
        stop = stop or 0
        return stop - len(common_end(words, text[:stop])), stop
    return start, start + len(common_start(words, text[start:])) if stop is None else stop


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _visible(text: str) -> list[int]:
    """Where each character lies that is not white space, and then the text's end."""
    return [*(at for at, character in enumerate(text) if not character.isspace()), len(text)]
