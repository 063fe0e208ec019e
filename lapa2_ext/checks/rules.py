"""Finding the rule in a prompt that a check stands for."""

import re
from collections.abc import Iterator, Sequence

from lapa2_ext.checks import languages, segments
from lapa2_ext.checks.check import Check
from lapa2_ext.checks.soundness import is_statement, stems_of
from lapa2_ext.checks.texts import folded

_CUES = {
    "lowercase": "lowercase capitals",
    "uppercase": "uppercase capitals",
    "bullets": "bullets lists",
}
_BOUNDS = {"<": "fewer than", "<=": "at most", ">": "more than", ">=": "at least"}
_MOST_WORDS = 80  # of all the orders together, if they are to stand in for a rule


def rules_for(check: Check, texts: Sequence[str]) -> list[str]:
    """Its own rule; or the sentence of the texts that has the most of its words; or, for a check
    that says nothing of itself, all their orders."""
    if check.rule is not None:
        return [check.rule]
    sentences, (_, kind, argument, _) = [*_sentences_in(texts)], check.parsed
    orders = [sentence for sentence in sentences if not is_statement(sentence)]
    if kind in ("starts", "ends", "contains", "never"):
        return [x for x in (*orders, *sentences) if folded(argument) in folded(x)][:1]
    cues = stems_of(_cue_of(check))
    best = max(orders, key=lambda sentence: len(cues & stems_of(sentence)), default="")
    if cues & stems_of(best):
        return [best]
    is_opaque = kind in ("function", "regex", "not")
    return orders if is_opaque and segments.count_words(" ".join(orders)) <= _MOST_WORDS else []


def in_words(check: Check) -> str:
    """An order that says what the check demands, or nothing if it cannot be told."""
    _, kind, argument, _ = check.parsed
    if counted := re.fullmatch(r"([<>=]=?)(\d+)", argument * (kind not in ("regex", "not"))):
        unit = "bullet points" if kind == "bullets" else kind
        return f"Answer in {_BOUNDS.get(counted[1], 'exactly')} {counted[2]} {unit}."
    if kind == "language" and argument in languages.NAMES:
        return f"Answer in {languages.NAMES[argument]}."
    orders = {"contains": f'Use the words "{argument}" in your answer.', "json": "Answer in JSON."}
    return orders.get(kind, f'End your answer with "{argument}".' * (kind == "ends"))


def _cue_of(check: Check) -> str:
    _, kind, argument, _ = check.parsed
    if kind == "function":
        return f"{check.name.replace('_', ' ')}" * (not check.name.startswith("check "))
    if kind == "language":
        return languages.NAMES.get(argument, "")
    if kind in ("regex", "not"):
        return " ".join(re.findall(r"\w{3,}", re.sub(r"\\.", " ", argument)))
    return _CUES.get(kind, kind)


def _sentences_in(texts: Sequence[str]) -> Iterator[str]:
    for text in texts:
        for place in segments.sentence_ranges(text):
            sentence = segments.LIST_MARK.sub("", text[place.start : place.stop]).strip()
            if sentence and not sentence.endswith(":"):
                yield sentence
