"""The one builder of requests: from a prompt, or from a row of token ids, to tokens with spans."""

import dataclasses
import functools
import itertools
import sys
import uuid
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from lapa2_ext.control.messages import (
    SYSTEM_ROLES,
    Messages,
    checked_messages,
    systems_of,
    with_examples,
    words_of,
)
from lapa2_ext.control.rule_gain import Turns
from lapa2_ext.control.schedules import is_built_in
from lapa2_ext.control.soft import Prefix, SoftPrefix
from lapa2_ext.control.spans import MAX_SPANS, Span, TokenSpan
from lapa2_ext.control.steering import Steering
from lapa2_ext.control.tool_messages import has_call
from lapa2_ext.prompts import echo, rule_spans
from lapa2_ext.prompts.chat import DATA, Encoder, has_tools, reads, texts_in
from lapa2_ext.prompts.locator import Locator
from lapa2_ext.prompts.markers import markers_of

_NOWHERE = range(0)

# What a span does to keys and values: the first position that it changes, and all that decides how.
Action = tuple[int, str]


def first_difference(ours: Sequence[Action], theirs: Sequence[Action]) -> int:
    """The first position that two rows steer differently, or a number beyond both."""
    one, other = Counter(ours), Counter(theirs)
    return min((first for first, _ in (one - other) + (other - one)), default=sys.maxsize)


@dataclass(frozen=True)
class Request:
    """One sequence that the model reads: a prompt under one branch of the method."""

    ids: list[int]  # with filler in the slots of a soft prefix, and without PEFT's virtual tokens
    length: int  # in positions, which count both, and any tokens that only a cache holds
    spans: Sequence[TokenSpan] = ()
    guarded: Sequence[list[int]] = ()  # the tokens of the texts that may not be recited
    soft: tuple[int, SoftPrefix] | None = None  # with its first position
    is_chat: bool = False
    begun: int = 0  # the last tokens that are a message which the reply goes on with

    def actions(self, outlasts_call: bool = False) -> list[Action]:
        """After its call, a user's own schedule may have changed, and so equals no other."""
        found = [(self.soft[0], f"soft prefix {id(self.soft[1])}")] if self.soft else []
        for span in (span for span in self.spans if span.boost):
            schedule: object = span.schedule
            if not is_built_in(span.schedule):
                schedule = uuid.uuid4() if outlasts_call else id(schedule)
            heads = span.calibration and (span.calibration[0].digest, span.calibration[1])
            action = schedule, span.positions, span.boost, heads, span.gain
            found.append((span.first_steered(self.length), repr(action)))
            if heads:  # they tell a prompt from a reply
                found.append((self.length - 1, "heads choose"))
        return found

    def without_filler(self) -> list[int]:
        first, slots = (self.soft[0], self.soft[1].slots) if self.soft else (0, 0)
        return self.ids[:first] + self.ids[first + slots :]


@dataclass(frozen=True)
class Layout:
    """A row's text. Its positions count neither virtual tokens nor a soft prefix."""

    ids: list[int]  # all of them, or in `steer` those that no cache holds
    locator: Locator
    implied: Sequence[range]  # the prefix, or the system messages
    anchor: range
    is_chat: bool = False  # so that `implied` has system messages


class RequestBuilder:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        virtual: int = 0,
        reference_joint: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        window: int | None = None,
    ) -> None:
        """`virtual` counts a PEFT model's tokens, which come first and are the span if none other
        is. `reference_joint` asks for the authors' layout, and is what follows the prefix there."""
        self._tokenizer, self._virtual, self._joint = tokenizer, virtual, reference_joint
        self._template_options, self._window = template_options or {}, window
        self._warned: set[str] = set()

    @functools.cached_property
    def encoder(self) -> Encoder:
        return Encoder(self._tokenizer, self._window)

    def from_prompt(self, prompt: str | Messages, steering: Steering, name: str) -> list[Request]:
        """One for each branch. A named span is boosted in the branches that hold it, and the anchor
        in those without a prefix, or in all if each has one."""
        layouts = [self.lay_out(prompt, prefix, steering, name) for prefix in steering.prefixes]
        found = [_in_any(layouts, span) for span in steering.spans or ()]
        requests = []
        for branch, (prefix, layout) in enumerate(zip(steering.prefixes, layouts, strict=True)):
            if prefix is not None and None in steering.prefixes:
                layout = dataclasses.replace(layout, anchor=_NOWHERE)
            named = [positions[branch] for positions in found]
            soft = prefix if isinstance(prefix, SoftPrefix) else None
            requests.append(self._request(layout, steering, named, soft))
        return requests

    def from_tokens(self, ids: list[int], length: int, steering: Steering, name: str) -> Request:
        """`ids` are the last of the row's `length` tokens. A cache or embeddings hold the rest."""
        locator = Locator(self._tokenizer, ids, name, first=length - len(ids))
        (prefix,), spans = steering.prefixes, steering.spans
        by_system = prefix is None and spans is None and not self._virtual
        by_words = any(span.positions is None for span in spans or ())
        if (prefix is not None or by_system or by_words) and (self._tokenizer is None or not ids):
            raise ValueError(
                "finding a text needs the tokenizer, as in steer(model, tokenizer, ...), and "
                "input_ids; in inputs_embeds, give positions"
            )
        gains = (x.schedule.gain_for(_NOWHERE, Turns(length)) for x in steering.targets().named)
        by_rule = (steering.heads or any(gains)) and ids and self._tokenizer is not None
        if (by_system or by_words or by_rule) and self._tokenizer.chat_template:
            _read_messages(self._tokenizer, locator, spans)
            locator.documents = None if reads(self._tokenizer, "documents", {}) else []
        implied = [locator.find(prefix, whole_words=True)] if isinstance(prefix, str) else []
        if by_system and not (locator.messages or steering.never):
            raise ValueError(f"no system message was found in {name}; name a text in spans")
        if by_system and locator.messages and steering.targets().system.is_on:
            _require_systems_first(locator)
            implied = self._systems(locator)
        named = [*map(locator.locate, spans or ())]

        anchor = _NOWHERE
        if steering.anchor_strength is not None:
            after = range(max((x.stop for x in (*implied, *named)), default=0), length)
            is_chat = locator.messages and (by_system or by_words)
            anchor = _question(locator) if is_chat else after
            if not anchor:
                raise ValueError(f"{name} has no prompt after its span for the anchor to boost")
        return self._request(Layout(ids, locator, implied, anchor, by_system), steering, named)

    def from_chat(self, chat: Locator, steering: Steering) -> Request:
        """For a chat that was rendered elsewhere, and whose messages have been found."""
        implied = self._systems(chat) if steering.targets().system.is_on else []
        named = [*map(chat.locate, steering.spans or ())]
        return self._request(Layout(chat.ids, chat, implied, _NOWHERE, True), steering, named)

    def _request(
        self,
        layout: Layout,
        steering: Steering,
        named: Sequence[range],
        soft: SoftPrefix | None = None,
    ) -> Request:
        ids, first = layout.ids, layout.locator.length - len(layout.ids)
        targets = steering.targets()
        default = targets.system if layout.is_chat else targets.prefix
        spans = [span for positions in layout.implied for span in default.at(positions)]
        for target, positions in zip(targets.named, named, strict=True):
            spans += target.at(positions)
        guarded = [
            text
            for positions, schedule, *_ in spans
            if positions.start >= first
            for text in [ids[positions.start - first : positions.stop - first]]
            if echo.is_guarded(self._tokenizer, text, positions.start, schedule)
        ]
        spans += targets.examples.at(layout.locator.tokens_across(layout.locator.examples))
        spans += targets.anchor.at(layout.anchor) if targets.anchor else []
        spans = rule_spans.completed(spans, steering.heads, layout.locator)
        is_chat, begun = bool(layout.locator.messages), _begun(layout.locator)

        if soft is None:
            spans = [_shifted(span, 0, self._virtual) for span in spans]
            if not layout.implied:
                spans = targets.prefix.at(range(self._virtual)) + spans
            length = self._virtual + layout.locator.length
            return Request(ids, length, spans, guarded, None, is_chat, begun)
        at = int(soft.after_start and ids[0] == self._tokenizer.bos_token_id)
        # The next token's logits need a real token to come from.
        ids = ids[:at] + ids[:1] * soft.slots + (ids[at:] or ids)
        spans = [_shifted(span, at, soft.slots) for span in spans]
        spans = targets.soft_prefix.at(range(at, at + soft.slots)) + spans
        return Request(ids, len(ids), spans, guarded, (at, soft), is_chat, begun)

    def lay_out(self, prompt: Any, prefix: Prefix | None, steering: Steering, name: str) -> Layout:
        text, anchor = (
            prefix if isinstance(prefix, str) else "",
            steering.anchor_strength is not None,
        )
        if not steering.is_chat(prompt):
            layout = self._plain(text, prompt, name)
        elif self._joint is not None:
            raise ValueError("the reference layout has no chat; use a prefix")
        else:
            layout = self._chat(text, prompt, name, steering)
        if anchor and not (layout.anchor and str(prompt).strip()):
            raise ValueError(f"the anchor has nothing to boost: {name} is empty")
        if not layout.ids:
            raise ValueError(f"{name} is empty, and this tokenizer has no start token")
        return layout

    def _plain(self, prefix: str, prompt: str, name: str) -> Layout:
        """Start token, prefix, a space unless one side has one, prompt."""
        if self._template_options:
            raise ValueError(f"{next(iter(self._template_options))} is for a chat, not for a text")
        touching = prefix and prompt and not (prefix[-1].isspace() or prompt[0].isspace())
        joint = " " * bool(touching) if self._joint is None else self._joint * bool(prefix)
        start = [] if self._tokenizer.bos_token_id is None else [self._tokenizer.bos_token_id]
        own = self.encoder.text(prefix + joint + prompt)
        ids, locator = start + own, Locator(self._tokenizer, own, name, first=len(start))
        if self._joint is not None:
            # Each span has its text's length but begins at the start token, so it ends one short.
            span, anchor = (range(len(self.encoder.text(x)))[: len(ids)] for x in (prefix, prompt))
            return Layout(ids, locator, [span] if span else [], anchor)
        span = locator.find(prefix, whole_words=True) if prefix else _NOWHERE
        anchor = range(max(span.stop, len(start)), len(ids))
        return Layout(ids, locator, [span] if span else [], anchor)

    def _chat(self, system: str, prompt: Any, name: str, steering: Steering) -> Layout:
        is_text = isinstance(prompt, str)
        messages = [{"role": "user", "content": prompt}] if is_text else checked_messages(prompt)
        has_system = any(message["role"] in SYSTEM_ROLES for message in messages)
        system *= systems_of(messages) != [system]  # the same one may be given twice
        if system and has_system:
            raise ValueError(f"{name} has a system message, so it takes no other, and no prefix")
        messages = [{"role": "system", "content": system}] * bool(system) + messages
        messages, examples = with_examples(messages, steering.examples)
        options = {**self._template_options, **(steering.chat_data or {})}
        ids, locator = self.encoder.chat(messages, options, name)
        if locator is None:
            locator = Locator(self._tokenizer, ids, name)
            _read_messages(self._tokenizer, locator, steering.spans)
            found = sum(x.role in SYSTEM_ROLES for x in locator.messages)
            if steering.spans is None and found < len(words_of(messages, *SYSTEM_ROLES)):
                raise ValueError(
                    "the chat template rewrites a system message; name a text in spans"
                )
            if steering.examples and len(locator.messages) != len(messages):
                raise ValueError("the chat template rewrites messages, so it takes no examples")
        locator.set_examples_apart(examples)
        locator.documents = texts_in(options.get("documents"))
        locator.has_tools = has_tools(self._tokenizer, messages, options)
        for option in DATA:
            if options.get(option) and not reads(self._tokenizer, option, options):
                self._warn_once(f"this chat template ignores {option}, so the model sees none")
        if any(map(has_call, messages)) and not reads(self._tokenizer, "tool_calls", options):
            self._warn_once("this chat template ignores tool_calls, so the model sees none")

        targets = steering.targets()
        may_lack = is_text or any(steering.prefixes) or bool(self._virtual)
        implied = self._systems(locator, may_lack) if targets.system.is_on else []
        anchor = _question(locator) if targets.anchor else _NOWHERE
        return Layout(ids, locator, implied, anchor, is_chat=True)

    def _systems(self, chat: Locator, may_lack: bool = False) -> list[range]:
        """The positions of every system and developer message."""
        found = [x.characters for x in chat.messages if x.role in SYSTEM_ROLES and x.characters]
        if len(found) > MAX_SPANS:
            raise ValueError(
                f"{chat.name} has {len(found)} system messages, and the limit is {MAX_SPANS} "
                "spans; name those to boost in spans"
            )
        if not (found or may_lack or chat.examples):
            self._warn_once(
                "a chat has no system message and no span, so nothing in it is boosted, "
                "not even the template's default system message"
            )
        return [*map(chat.tokens_of, found)]

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=1)


def _in_any(layouts: Sequence[Layout], span: Span) -> list[range]:
    """The span's positions in each layout. Raises if none holds it."""
    found, failure = [], None
    for layout in layouts:
        try:
            found.append(layout.locator.locate(span))
        except ValueError as error:
            found.append(_NOWHERE)
            failure = error
    if failure and not any(found):
        raise failure
    return found


def _read_messages(
    tokenizer: PreTrainedTokenizerBase, locator: Locator, spans: Sequence[Span] | None
) -> None:
    markers = markers_of(tokenizer)
    numbered = any(span.message is not None and span.message >= 0 for span in spans or ())
    if spans is None or (numbered and markers.merges_system):  # which would shift the numbers
        markers.require_system()
    locator.messages = markers.messages(markers.marked_text(locator))
    locator.has_tools = markers.has_tools(locator)


def _require_systems_first(chat: Locator) -> None:
    """In tokens, a later system message cannot be told from one that a user has typed."""
    turns = itertools.dropwhile(lambda x: x.role in SYSTEM_ROLES, chat.messages)
    if any(x.role in SYSTEM_ROLES for x in turns):
        raise ValueError(
            f"{chat.name} has a system message after another turn, which a user may have typed; "
            "name the texts to boost in spans, or pass the messages to lapa2_ext.generate"
        )


def _question(chat: Locator) -> range:
    """The positions of the user's last message that has any words."""
    found = [x.characters for x in chat.messages if x.role == "user" and x.characters]
    return chat.tokens_of(found[-1]) if found else _NOWHERE


def _begun(chat: Locator) -> int:
    words = chat.messages[-1].characters if chat.messages else _NOWHERE
    if not words or chat.messages[-1].role != "assistant" or chat.text[words.stop :].strip():
        return 0
    return chat.length - chat.tokens_of(words).start


def _shifted(span: TokenSpan, at: int, by: int) -> TokenSpan:
    """After `by` tokens are put in at position `at`."""
    start, stop = span.positions.start, span.positions.stop
    return span._replace(positions=range(start + by * (start >= at), stop + by * (stop > at)))
