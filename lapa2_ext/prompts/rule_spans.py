"""The spans that a boosted rule brings with it: a chat's earlier turns, and its question."""

from collections.abc import Sequence
from typing import NamedTuple

from lapa2_ext.control.heads import Heads, Role
from lapa2_ext.control.messages import SYSTEM_ROLES
from lapa2_ext.control.rule_gain import MOST_STEERED, Part
from lapa2_ext.control.schedules import Constant, RuleGain
from lapa2_ext.control.spans import MAX_SPANS, TokenSpan
from lapa2_ext.prompts.locator import Locator

_KERNEL_SPANS = 8


class _Chat(NamedTuple):
    """Positions. A plain text has neither a history nor a question."""

    history: range = range(0)
    question: range = range(0)  # the user's last message
    header: int = 0  # the tokens that follow the last message
    has_tools: bool = False


def completed(spans: Sequence[TokenSpan], heads: Heads | None, locator: Locator) -> list[TokenSpan]:
    """The added spans never push a row off the kernels."""
    own = [*spans]
    added: list[TokenSpan] = []
    if heads is not None and any(x.boost > 0 and x.schedule.takes_heads for x in own):
        own, added = _with_heads(own, heads, _chat(locator, own))
    if any(x.boost > 0 and x.schedule.has_gain for x in own):
        own, further = _with_parts(own, _chat(locator, own), locator.length)
        added += further
    room = (_KERNEL_SPANS if len(own) <= _KERNEL_SPANS else MAX_SPANS) - len(own)
    return [*own, *added[: max(room, 0)]]


def _with_heads(
    spans: Sequence[TokenSpan], heads: Heads, chat: _Chat
) -> tuple[list[TokenSpan], list[TokenSpan]]:
    """Heads serve no suppressed span: some heads' bias is negative, and would then be a boost."""
    served = [x for x in spans if x.boost > 0 and x.schedule.takes_heads]
    boost, heads_alone = (
        max(x.boost for x in served),
        Constant(0, prefill=served[0].schedule.prefill),
    )
    return [x._replace(calibration=(heads, Role.RULE)) if x in served else x for x in spans], [
        TokenSpan(positions, heads_alone, boost, calibration=(heads, role))
        for role, positions in ((Role.HISTORY, chat.history), (Role.QUESTION, chat.question))
        if positions
    ]


def _with_parts(
    spans: Sequence[TokenSpan], chat: _Chat, length: int
) -> tuple[list[TokenSpan], list[TokenSpan]]:
    """Earlier turns are read unsteered, so their keys and values serve every later turn."""
    rules = [x for x in spans if x.boost > 0 and x.schedule.has_gain]
    early = [x for x in rules if chat.history and x.positions.stop <= chat.history.start]
    steered = min(length - chat.question.start, MOST_STEERED)
    if early and chat.has_tools:  # the first token decides on a call, and a rule would talk instead
        steered = 0

    def with_part(span: TokenSpan, role: Role, distance: int = 0) -> TokenSpan:
        own = min(steered, length - span.positions.stop)
        return span._replace(part=Part(role, own, chat.header, distance))

    distance = chat.question.start - chat.history.start
    own = [with_part(x, Role.RULE, distance * (x in early)) if x in rules else x for x in spans]
    if not early:
        return own, []
    boost = max(x.boost for x in early)
    history = range(chat.history.start, min(chat.history.stop + 1, chat.question.start))  # closed
    return own, [
        with_part(TokenSpan(positions, RuleGain(prefill=early[0].schedule.prefill), boost), role)
        for role, positions in ((Role.HISTORY, history), (Role.QUESTION, chat.question))
    ]


def _chat(locator: Locator, spans: Sequence[TokenSpan]) -> _Chat:
    """The history is the turns before the question that follow every boosted text and system
    message among them."""
    messages = [x for x in locator.messages if x.characters]
    last = max((i for i, x in enumerate(messages) if x.role == "user"), default=None)
    if last is None:
        return _Chat()
    first = max((i + 1 for i in range(last) if messages[i].role in SYSTEM_ROLES), default=0)
    history = range(0)
    if turns := [x.characters for x in messages[first:last]]:
        history = locator.tokens_of(range(turns[0].start, turns[-1].stop))
        stops = [
            x.positions.stop for x in spans if x.boost > 0 and x.positions.start < history.stop
        ]
        history = range(max([history.start, *stops]), history.stop)
    header = locator.length - locator.tokens_of(messages[-1].characters).stop
    return _Chat(history, locator.tokens_of(messages[last].characters), header, locator.has_tools)
