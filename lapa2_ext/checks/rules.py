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
_MOST_GUESSES = 3
# A rule that a program can check is on the form of every reply.
_ON_FORM = re.compile(
    r"\b(?:always|every|each|only|whole|repl|answer|respon|messag|writ|speak|talk|us(?:e|ing)\b|say"
    r"|start|begin|end|finish|close|sign|address|call|mention|includ|word|sentenc|letter|list|format)"
    r"|[\"\u201c]",
    re.IGNORECASE,
)


def rules_for(check: Check, texts: Sequence[str], guesses: bool = True) -> list[str]:
    """Its own rule; or the sentence of the texts that has the most of its words; or, for a check
    that says nothing of itself, and with `guesses`, the few that say the most on a reply's form."""
    if check.rule is not None:
        return [check.rule]
    sentences, (_, kind, argument, _) = [*_sentences_in(texts)], check.parsed
    orders = [sentence for sentence in sentences if not is_statement(sentence)]
    ranked = sorted(orders, key=lambda x: -len(_ON_FORM.findall(x)) / (len(x.split()) + 4))
    if kind in ("starts", "ends", "contains", "never"):
        return [x for x in (*ranked, *sentences) if folded(argument) in folded(x)][:1]
    cues = stems_of(_cue_of(check))
    best = max(ranked, key=lambda sentence: len(cues & stems_of(sentence)), default="")
    if cues & stems_of(best):
        return [best]
    if not guesses or kind not in ("function", "regex", "not"):
        return []
    return [sentence for sentence in orders if sentence in ranked[:_MOST_GUESSES]]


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
