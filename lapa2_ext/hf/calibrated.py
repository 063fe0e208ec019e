"""The spans of a row under calibrated heads: its rules, and two more that a chat implies."""

from collections.abc import Sequence

from lapa2_ext.control.heads import Heads, Role
from lapa2_ext.control.messages import SYSTEM_ROLES
from lapa2_ext.control.schedules import Constant
from lapa2_ext.control.spans import TokenSpan
from lapa2_ext.hf.locator import Locator

_KERNEL_SPANS = 8
_HEADS_ALONE = Constant(0, prefill=True)


def with_heads(spans: Sequence[TokenSpan], heads: Heads, locator: Locator) -> list[TokenSpan]:
    """Heads serve the default's spans, unless those are suppressed: some heads' bias is negative,
    and would then be a boost. The implied spans never push a row off the kernels."""
    rules = [x for x in spans if x.schedule._takes_heads and x.boost > 0]
    if not rules:
        return [*spans]
    own = [x._replace(calibration=(heads, Role.RULE)) if x in rules else x for x in spans]
    boost = max(x.boost for x in rules)
    implied = [
        TokenSpan(positions, _HEADS_ALONE, boost, calibration=(heads, role))
        for role, positions in _implied(locator, [x.positions for x in spans if x.boost > 0])
        if positions
    ]
    return own + (implied[: _KERNEL_SPANS - len(own)] if len(own) <= _KERNEL_SPANS else implied)


def _implied(locator: Locator, boosted: Sequence[range]) -> list[tuple[Role, range]]:
    """The history is the turns before the question that follow every boosted text and system
    message among them."""
    messages = [x for x in locator.messages if x.characters]
    last = max((i for i, x in enumerate(messages) if x.role == "user"), default=None)
    if last is None:
        return []
    first = max((i + 1 for i in range(last) if messages[i].role in SYSTEM_ROLES), default=0)
    history = range(0)
    if turns := [x.characters for x in messages[first:last]]:
        history = locator.tokens_of(range(turns[0].start, turns[-1].stop))
        stops = [x.stop for x in boosted if x.start < history.stop]
        history = range(max([history.start, *stops]), history.stop)
    return [(Role.HISTORY, history), (Role.QUESTION, locator.tokens_of(messages[last].characters))]
