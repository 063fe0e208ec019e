"""The spans that the default for rules adds to a row's own."""

import itertools
from collections.abc import Iterator, Sequence

from lapa2_ext.control.heads import Heads, Role
from lapa2_ext.control.messages import SYSTEM_ROLES
from lapa2_ext.control.prohibitions import forbidden_words
from lapa2_ext.control.schedules import Constant
from lapa2_ext.control.spans import MAX_SPANS, TokenSpan
from lapa2_ext.hf.locator import Locator

_KERNEL_SPANS = 8
_HEADS_ALONE = Constant(0, prefill=True)


def completed(spans: Sequence[TokenSpan], heads: Heads | None, locator: Locator) -> list[TokenSpan]:
    """Heads serve the default's spans, unless those are suppressed: some heads' bias is negative,
    and would then be a boost. The added spans never push a row off the kernels."""
    own, added = [*spans], []
    if heads is not None and (served := [x for x in spans if _is_boosted_rule(x)]):
        own = [x._replace(calibration=(heads, Role.RULE)) if x in served else x for x in spans]
        boost = max(x.boost for x in served)
        added = [
            TokenSpan(positions, _HEADS_ALONE, boost, calibration=(heads, role))
            for role, positions in _implied(locator, [x.positions for x in spans if x.boost > 0])
            if positions
        ]
    room = (_KERNEL_SPANS if len(own) <= _KERNEL_SPANS else MAX_SPANS) - len(own)
    offsets = (offset for x in own if _is_boosted_rule(x) for offset in _offsets(x, locator))
    return [*own, *itertools.islice(itertools.chain(added, offsets), max(room, 0))]


def _is_boosted_rule(span: TokenSpan) -> bool:
    return span.schedule._is_rule_default and span.boost > 0


def _offsets(rule: TokenSpan, locator: Locator) -> Iterator[TokenSpan]:
    """Spans that take the rule's bias off the words that it forbids."""
    if not (place := locator.characters_of(rule.positions)):
        return
    for words in forbidden_words(locator.text[place.start : place.stop]):
        positions = locator.tokens_of(range(place.start + words.start, place.start + words.stop))
        yield rule._replace(positions=positions, boost=-rule.boost, guidance=0)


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
