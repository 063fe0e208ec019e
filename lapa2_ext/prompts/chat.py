"""From a user's texts and messages to tokens. The name of a special token in them stays text."""

import copy
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from lapa2_ext.control import tool_messages
from lapa2_ext.control.messages import Messages, with_parts, with_texts
from lapa2_ext.prompts import marks
from lapa2_ext.prompts.locator import Locator, Message
from lapa2_ext.prompts.marks import TYPED, DroppedMessage, Marks, squeezed, visible_in
from lapa2_ext.prompts.tokens import decode, encode, new_text, special_tokens

DATA = ("tools", "documents")  # the options that hold users' texts
_PROBED = 16  # the first calls, which show how a template takes their arguments
_TOOLS = re.compile(r"(available_|builtin_|custom_|xml_|python_)?tools|functions")
_PIECE = 16_384  # characters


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


def reads(tokenizer: PreTrainedTokenizerBase, name: str, options: Mapping[str, Any]) -> bool:
    """Whether the chat template may read this option."""
    return name in str(options.get("chat_template") or tokenizer.chat_template)


def has_tools(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, options: Mapping[str, Any]
) -> bool:
    """Whether the model gets a list of tools. Some templates take it under another name, or from
    the system message."""
    holders = options, *messages[:1]
    names = (name for x in holders for name, value in x.items() if value and _TOOLS.fullmatch(name))
    return any(reads(tokenizer, name, options) for name in names)


def texts_in(documents: Any) -> list[str]:
    if isinstance(documents, Mapping | list | tuple):
        items = documents.values() if isinstance(documents, Mapping) else documents
        return [text for item in items for text in texts_in(item)]
    return [documents] if isinstance(documents, str) else []


def special_names(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
    names = sorted({*special_tokens(tokenizer).values()}, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, names)) or "(?!)")


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, window: int | None = None) -> None:
        """A text far past the model's `window` is refused before all of it is tokenized."""
        self._tokenizer, self._special, self._marks = tokenizer, special_names(tokenizer), Marks()
        self._window = window

    def text(self, text: str) -> list[int]:
        self._require_room(text)
        return encode(self._splitter if self._special.search(text) else self._tokenizer, text)

    def continuation(self, text: str) -> list[int]:
        """Tokens that add just this to a text. Some tokenizers put a space before each text."""
        after_line = self.text(f"\n{text}")[len(self.text("\n")) :]
        choices = self.text(text), self.text(text.removeprefix(" ")), after_line
        exact = (ids for ids in choices if new_text(self._tokenizer, ids, joins=True) == text)
        return next(exact, choices[0])

    def chat(
        self, messages: Messages, options: Mapping[str, Any], name: str
    ) -> tuple[list[int], Locator | None]:
        """The tokens, and their locator unless the marks changed what the template wrote."""
        groups = [*itertools.starmap(tool_messages.in_common_form, enumerate(messages))]
        numbers = [number for number, group in enumerate(groups) for _ in group]
        failures: list[ValueError] = []
        for form in _forms([*itertools.chain(*groups)]):
            try:
                ids, locator = self._chat(form, options, name)
            except _FarTooLong:
                raise
            except ValueError as error:
                failures.append(error)
                continue
            if locator is not None:
                locator.messages = _regrouped(locator.messages, numbers)
            return ids, locator
        dropped = [error for error in failures if isinstance(error, DroppedMessage)]
        raise [*dropped[-1:], *failures][0]

    def _require_room(self, text: str) -> None:
        """A cut adds a few tokens at most, so pieces that fill two windows leave no doubt."""
        if self._window is None or len(text) <= _PIECE:
            return
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        counts = itertools.accumulate(len(encode(self._tokenizer, piece)) for piece in pieces)
        if any(count > 2 * self._window for count in counts):
            raise _FarTooLong(
                f"a text of {len(text):,} characters far exceeds the model's window of "
                f"{self._window} tokens"
            )

    def _require_read(self, messages: Messages, options: Mapping[str, Any], text: str) -> None:
        """Raises if the template prints a list of parts as data, or a call's arguments as Python
        would. `text` is its rendering."""
        joined = [with_texts([x], every_part=x["role"] != "tool")[0] for x in messages]
        if joined != messages:
            key = self._marks.mark(TYPED)  # which only such a print would show
            tagged = [
                x if x is y else x | {"content": [{**part, key: ""} for part in x["content"]]}
                for x, y in zip(messages, joined, strict=True)
            ]
            if key in render(self._tokenizer, tagged, options):
                raise ValueError("the chat template prints a message's parts as data")
        functions = [x for message in messages for x in tool_messages.functions_in(message)]
        for arguments in [*filter(None, (x.get("arguments") for x in functions))][:_PROBED]:
            if isinstance(arguments, Mapping) and str(arguments) in text:
                raise ValueError("the chat template prints a call's arguments as Python data")

    def _chat(
        self, messages: Messages, options: Mapping[str, Any], name: str
    ) -> tuple[list[int], Locator | None]:
        text = render(self._tokenizer, messages, options)
        self._require_room(text)
        self._require_read(messages, options, text)
        with_marks = self._marks.around(self._with_typed(messages))
        data = {x: self._with_typed(options.get(x)) for x in DATA}
        marked = render(self._tokenizer, with_marks, {**options, **data})
        self._marks.require_all(messages, marked)
        if (places := self._marks.places(marked, text)) is None:
            if self._marks.mark(TYPED) in marked:
                raise ValueError("this chat template cannot keep a special token's name as text")
            return self._encoded(text, ()), None
        visible = visible_in(text)
        ids = self._encoded(text, {visible[count] for kind, _, count in places if kind == TYPED})

        locator = Locator(self._tokenizer, ids, name)
        parts = self._moved(marks.words_at(messages, places, text), text, locator.text)
        locator.messages = marks.located(messages, parts, locator.text)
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
            return self._special.sub(lambda name: self._marks.mark(TYPED) + name[0], value)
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
        if squeezed(text) == squeezed(decoded):
            return parts
        edges, visible = sorted({0, *itertools.chain(*parts)}), visible_in(text)
        pieces = (text[visible[a] : visible[b]] for a, b in itertools.pairwise(edges))
        read = (decode(self._tokenizer, encode(self._tokenizer, piece)) for piece in pieces)
        counts = itertools.accumulate((len(squeezed(piece)) for piece in read), initial=0)
        new = dict(zip(edges, counts, strict=True))
        return [(new[start], new[stop]) for start, stop in parts]


class _FarTooLong(ValueError):
    pass


def _forms(messages: Messages) -> Iterator[Messages]:
    """The chat as it is, and then for templates that take only one kind of content, or only a text
    as a call's arguments."""
    filled = [x | {"content": ""} if x.get("content") is None else x for x in messages]
    forms = [messages, with_texts(messages), filled, with_texts(filled)]
    forms += [with_texts(filled, every_part=True), with_parts(filled)]
    forms += [tool_messages.with_calls(form, tool_messages.as_json_text) for form in forms]
    return (form for number, form in enumerate(forms) if form not in forms[:number])


def _regrouped(found: Sequence[Message], numbers: Sequence[int]) -> list[Message]:
    """One for each of the caller's messages, whose tool results have become messages."""
    messages = []
    for _, group in itertools.groupby(zip(numbers, found, strict=True), key=lambda x: x[0]):
        own = [message for _, message in group]
        words = [x.characters for x in own if x.characters] or [range(0)]
        messages.append(Message(own[-1].role, range(words[0].start, words[-1].stop)))
    return messages
