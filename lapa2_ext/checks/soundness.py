"""Whether a reply is sound: it does not loop, does not recite its rule, and is on the question.

A check alone is easily passed by rubbish, such as the demanded word over and over.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import regex

from lapa2_ext.checks import counting, segments
from lapa2_ext.checks.segments import words_of

_MOST_REPETITION = 0.3  # of word trigrams
_LOOP_WORDS, _LOOP_TIMES = 6, 3
_STUTTER = re.compile(r"(\S.{0,19}?)(?:\s*\1){7,}", re.DOTALL)
_DRAWN = regex.compile(r"[\s\p{Pd}\p{Block=Box_Drawing}\p{Block=Block_Elements}=_.*#~+:/\\…]+")
_MOST_EQUAL_DIGITS = 32
_ENDS_A_SENTENCE = regex.compile(r"\p{Sentence_Terminal}\W{0,4}\Z")
_ONE_QUESTION = regex.compile(r"[^\p{Sentence_Terminal}:\n]+[?\uff1f؟]\W*")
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
_ALSO_FOREIGN = {"a", "am", "an", "as", "do", "i", "in", "me", "no", "on", "so", "to", "was"}


def loops(reply: str) -> bool:
    """A table's rows, a list's items and lines of code may be much alike, but not equal."""
    lines = [line.rstrip() for line in reply.splitlines() if line.strip()]
    prose = [x for x in lines if _ENDS_A_SENTENCE.search(x) and not segments.LIST_MARK.match(x)]
    if any(_repeats_words(text) for text in ("\n".join(prose), *({*lines} - {*prose}))):
        return True
    worded = filter(None, (tuple(words_of(segments.LIST_MARK.sub("", x))) for x in lines))
    counts = Counter(worded)
    again = sum(len(words) * (n - 1) for words, n in counts.items() if n >= _LOOP_TIMES)
    total = sum(len(words) * n for words, n in counts.items())
    return again > _MOST_REPETITION * total or any(map(_stutters, _STUTTER.finditer(reply)))


def _repeats_words(text: str) -> bool:
    words = words_of(text)
    runs = Counter(counting.ngrams(words, _LOOP_WORDS))
    return (
        counting.repetition(words) > _MOST_REPETITION
        or max(runs.values(), default=0) >= _LOOP_TIMES + len(words) // 100
    )


def _stutters(run: re.Match[str]) -> bool:
    """A line that is drawn, a repeating decimal and the cells of a table are no stutter."""
    if _DRAWN.fullmatch(run[1]) or "|" in run[1]:
        return False
    return not re.fullmatch(r"[\d,. ]+", run[1]) or run[0].count(run[1]) > _MOST_EQUAL_DIGITS


def is_statement(sentence: str) -> bool:
    """Whether this sentence of a system message tells a fact, and gives no order."""
    return bool(_STATEMENT.match(sentence)) and not _ORDER.search(sentence)


def recites(reply: str, rules: Iterable[str], demanded: Sequence[str] = ()) -> bool:
    """Six words of a rule in a row, or a whole shorter sentence of at least four. A fact, what the
    rule quotes and what a check demands may be said."""
    words, lengths = words_of(reply), range(_SHORTEST_RULE, _RECITAL_WORDS + 1)
    said = {run for length in lengths for run in counting.ngrams(words, length)}
    for rule in rules:
        rest = re.sub(counting.QUOTED, "\0", counting.without_demands(rule, demanded))
        for sentence in re.split(r"(?<=[.!?])\s+|\n", rest):
            if is_statement(sentence):
                continue
            parts = [words_of(part) for part in sentence.split("\0")]
            length = max(min(sum(map(len, parts)), _RECITAL_WORDS), _SHORTEST_RULE)
            if any(run in said for part in parts for run in counting.ngrams(part, length)):
                return True
    return False


def stems_of(text: str) -> set[str]:
    common = set(_COMMON.split())
    words = (word.partition("'")[0] for word in words_of(text))
    words = (word for word in words if word not in common and len(word) > word.isascii())
    return {word.removesuffix("s")[:_STEM_LETTERS] for word in words}


def repeats_question(reply: str, question: str, demanded: Sequence[str] = ()) -> bool:
    """Apart from what a check demands, it is that question once more, or in another language. A
    question back, in the user's own language, is a reply."""
    for phrase in demanded:
        if words_of(phrase):
            reply = re.sub(rf"{re.escape(phrase)}[.,!:]*", "", reply, flags=re.IGNORECASE)
    words, asked = words_of(reply), words_of(question)
    if words == asked:
        return bool(words)
    if not (_ONE_QUESTION.fullmatch(reply.strip()) and regex.search("[?\uff1f؟]", question)):
        return False
    own, common = stems_of(reply), {*_COMMON.split()} - _ALSO_FOREIGN
    is_translated = common.isdisjoint(words) != common.isdisjoint(asked)
    is_reworded = bool(own) and own <= stems_of(question)
    return len(words) <= 2 * len(asked) + 2 and (is_translated or is_reworded)


def strays(reply: str, rules: Iterable[str], question: str, plain: str = "") -> bool:
    """It shares no word of content with the question or a `plain` answer. That proves nothing of a
    few words or of another language, unless all its words are the rule's."""
    words, own, ruled = words_of(reply), stems_of(reply), stems_of(" ".join(rules))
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
    if repeats_question(reply, question, demanded):
        return "repeats the question"
    return "leaves the question" if strays(reply, rules, question, plain) else None
