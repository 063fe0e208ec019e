"""What a boosted rule needs to know of its chat: where the earlier turns and the question lie."""

from collections.abc import Sequence
from typing import NamedTuple

from lapa2_ext.control.heads import Heads, Role
from lapa2_ext.control.messages import SYSTEM_ROLES
from lapa2_ext.control.rule_gain import OPENING, Gain
from lapa2_ext.control.schedules import Constant
from lapa2_ext.control.spans import MAX_SPANS, TokenSpan
from lapa2_ext.prompts.locator import Locator

_KERNEL_SPANS = 8


class _Chat(NamedTuple):
    """Positions. A plain text has neither a history nor a question."""

    history: range = range(0)
    question: range = range(0)  # the user's last message


def completed(spans: Sequence[TokenSpan], heads: Heads | None, locator: Locator) -> list[TokenSpan]:
    """The spans that calibrated heads add never push a row off the kernels."""
    own = [*spans]
    added: list[TokenSpan] = []
    if heads is not None and any(x.boost > 0 and x.schedule.takes_heads for x in own):
        own, added = _with_heads(own, heads, _chat(locator, own))
    if any(x.schedule.has_gain for x in own):
        chat = _chat(locator, own)
        own = [x._replace(gain=_gain(x, chat, locator)) if x.schedule.has_gain else x for x in own]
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


def _gain(span: TokenSpan, chat: _Chat, locator: Locator) -> Gain:
    """Two kinds of first token are left to the plain model. One decides on a tool call, where a
    rule would make the model talk instead. The other follows a rule that no turn has weakened,
    where the model would open with the rule's own words."""
    is_early = bool(chat.history) and span.positions.stop <= chat.history.start
    is_fresh = span.positions.stop <= chat.question.start and not chat.history
    opening = min(OPENING, locator.length - span.positions.stop)
    shift = (chat.question.start - chat.history.start) * is_early
    return Gain(0 if locator.has_tools or is_fresh else opening, shift)


def _chat(locator: Locator, spans: Sequence[TokenSpan]) -> _Chat:
    """The history is the turns before the question that follow every boosted text and system
    message among them."""
    messages = [x for x in locator.messages if x.characters]
    last = max((i for i, x in enumerate(messages) if x.role == "user"), default=None)
    if last is None:
        return _Chat()
    first = max((i + 1 for i in range(last) if messages[i].role in SYSTEM_ROLES), default=0)
    history = locator.tokens_across(messages[first:last])
    stops = [x.positions.stop for x in spans if x.boost > 0 and x.positions.start < history.stop]
    history = range(max([history.start, *stops]), history.stop)
    return _Chat(history, locator.tokens_of(messages[last].characters))
