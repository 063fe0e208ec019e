"""What a boosted rule needs to know of its chat: where the earlier turns and the question lie."""

from collections.abc import Sequence

from lapa2_ext.control.heads import Heads, Role
from lapa2_ext.control.messages import SYSTEM_ROLES
from lapa2_ext.control.rule_gain import Turns
from lapa2_ext.control.schedules import Constant
from lapa2_ext.control.spans import MAX_SPANS, TokenSpan
from lapa2_ext.ops.inputs import KERNEL_SPANS
from lapa2_ext.prompts.locator import Locator


def completed(spans: Sequence[TokenSpan], heads: Heads | None, locator: Locator) -> list[TokenSpan]:
    """With their gains and calibrated heads, whose further spans never push a row off the kernels.

    Heads serve no suppressed span: some heads' bias is negative, and would then be a boost.
    """
    turns, own = _turns(locator, spans), []
    for span in spans:
        calibration = span.schedule.calibration_by(heads) if heads and span.boost > 0 else None
        gain = span.schedule.gain_for(span.positions, turns)
        own.append(span._replace(calibration=calibration, gain=gain))
    if heads is None or not (served := [span for span in own if span.calibration]):
        return own
    no_bias, boost = Constant(0, prefill=served[0].schedule.prefill), max(x.boost for x in served)
    added = [
        TokenSpan(positions, no_bias, boost, calibration=(heads, role))
        for role, positions in ((Role.HISTORY, turns.history), (Role.QUESTION, turns.question))
        if positions
    ]
    room = (KERNEL_SPANS if len(own) <= KERNEL_SPANS else MAX_SPANS) - len(own)
    return own + added[: max(room, 0)]


def _turns(locator: Locator, spans: Sequence[TokenSpan]) -> Turns:
    """The history is the turns before the question that follow every boosted text and system
    message among them."""
    messages = [x for x in locator.messages if x.characters]
    last = max((i for i, x in enumerate(messages) if x.role == "user"), default=None)
    if last is None or not spans:
        return Turns(locator.length, has_tools=locator.has_tools)
    first = max((i + 1 for i in range(last) if messages[i].role in SYSTEM_ROLES), default=0)
    history = locator.tokens_across(messages[first:last])
    stops = [x.positions.stop for x in spans if x.boost > 0 and x.positions.start < history.stop]
    history = range(max([history.start, *stops]), history.stop)
    question = locator.tokens_of(messages[last].characters)
    return Turns(locator.length, history, question, locator.has_tools)
