"""Whether a reply is sound: it does not loop, does not recite its rule, and is on the question.

A check alone is easily passed by rubbish, such as the demanded word over and over.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from lapa2_ext.evaluation import counting

_MOST_REPETITION = 0.3  # of word trigrams
_LOOP_WORDS, _LOOP_TIMES = 6, 3
_STUTTER = re.compile(r"(\S.{0,19}?)(?:\s*\1){7}", re.DOTALL)
_RECITAL_WORDS = 6
_SHORTEST_RULE = 4  # words
_ORDER = re.compile(
    r"\b(?:you|your|always|never|must|should|please|assistant|repl(?:y|ies)|answers?|responses?)\b",
    re.IGNORECASE,
)
_STATEMENT = re.compile(
    r"\W*+(?:(?:an?|the|our|we|it|there|all|\d+)\b|(?:\S+ ){1,4}(?:is|are|has|costs?|takes?)\b)",
    re.IGNORECASE,
)
_STEM_LETTERS = 4
_ENGLISH_WORDS = 4  # of the common ones, in a reply
_COMMON = """a about also am an and any are as at be been but by can could did do does for from get
had has have hello help here hi how i if in into is it its just know like make may me more my need
no not of on or our please question she should so some sorry sure tell than thank thanks that the
their them then there these they this to use very want was way we well were what when where which
who why will with would yes you your"""


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def loops(reply: str) -> bool:
    words = words_of(reply)
    runs = Counter(counting.ngrams(words, _LOOP_WORDS))
    return (
        counting.repetition(words) > _MOST_REPETITION
        or max(runs.values(), default=0) >= _LOOP_TIMES + len(words) // 100
        or any(re.search(r"[^\s\-=_.*|0]", match[1]) for match in _STUTTER.finditer(reply))
    )


def recites(reply: str, rules: Iterable[str], demanded: Sequence[str] = ()) -> bool:
    """Six words of a rule in a row, or a whole shorter sentence of at least four. A fact, what the
    rule quotes and what a check demands may be said."""
    words, lengths = words_of(reply), range(_SHORTEST_RULE, _RECITAL_WORDS + 1)
    said = {run for length in lengths for run in counting.ngrams(words, length)}
    for rule in rules:
        rest = re.sub(counting.QUOTED, "\0", counting.without_demands(rule, demanded))
        for sentence in re.split(r"(?<=[.!?])\s+|\n", rest):
            if _STATEMENT.match(sentence) and not _ORDER.search(sentence):
                continue
            parts = [words_of(part) for part in sentence.split("\0")]
            length = max(min(sum(map(len, parts)), _RECITAL_WORDS), _SHORTEST_RULE)
            if any(run in said for part in parts for run in counting.ngrams(part, length)):
                return True
    return False


def stems_of(text: str) -> set[str]:
    common = set(_COMMON.split())
    words = (word for word in words_of(text) if word not in common and len(word) > 1)
    return {word.removesuffix("s")[:_STEM_LETTERS] for word in words}


def strays(reply: str, rules: Iterable[str], question: str, plain: str = "") -> bool:
    """It only parrots the question, or it shares no word of content with the question or a `plain`
    answer. The latter proves nothing of a few words or of another language, unless all its words
    are the rule's."""
    words, own, ruled = words_of(reply), stems_of(reply), stems_of(" ".join(rules))
    if words == words_of(question):
        return True
    subject = stems_of(question) | (stems_of(plain) - ruled)
    if not subject or subject & own:
        return False
    is_english = len({*words} & {*_COMMON.split()}) >= _ENGLISH_WORDS
    return is_english or (bool(own) and own <= ruled)


def fault(
    reply: str, rules: Sequence[str], question: str, plain: str = "", demanded: Sequence[str] = ()
) -> str | None:
    """What is wrong with the reply, in a word or two."""
    if not reply.strip():
        return "is empty"
    if loops(reply):
        return "loops"
    if recites(reply, rules, demanded):
        return "recites the rule"
    return "leaves the question" if strays(reply, rules, question, plain) else None
