"""Finding the words that an English rule forbids.

Attention on a word invites copying it, whatever the sentence says. A boost on all of 'Never mention
Acme' therefore makes a small model mention Acme.
"""

import re
from collections.abc import Iterator

_NOT = r"(?:\bnever|\bnot|n['\u2019]t|\bavoid|\brefrain\s+from)(?:\s+(?:ever|allowed\s+to|to))?\s+"
_SPEAK = (
    r"(?:mention|nam|say|reveal|disclos|shar|discuss|recommend|suggest|repeat|output|tell)(?:e|ing)?"
    r"|(?:talk|speak|writ)(?:e|ing)?\s+(?:about|of)|refer(?:ring)?\s+to|bring(?:ing)?\s+up"
)
_WORD = r"(?:(?:the|any)\s+)?(?:following\s+)?(?:(?:key)?word|name|term|phrase)s?\b:?"
_USE = r"(?:us|writ|includ|contain)(?:e|ing)?\s+"
_OPEN, _CLOSE = r"[\"'\u201c\u2018]", r"[\"'\u201d\u2019]"
_CLAUSE = (
    r"[^\n]{1,200}?(?=[.!?;](?:\s|$)|\n|$|,?\s+(?:but|unless|and\s+always|instead)\b|,\s+and\b)"
)
_BANNED = (
    r"\s+(?:(?:is|are)\s+(?:forbidden|banned|prohibited|not\s+allowed)"
    r"|(?:must|should|may)\s+(?:not|never)\s+(?:appear|be\s+(?:used|mentioned)))"
)
_PROHIBITION = re.compile(
    rf"{_NOT}(?:(?:{_SPEAK})\s+|(?:{_USE})?(?:{_WORD}\s+|(?={_OPEN})))({_CLAUSE})"
    rf"|(?:(?<!\w)({_OPEN}[^\n\"'\u201d\u2019]{{1,80}}{_CLOSE})|\b{_WORD}\s+(\w+)){_BANNED}",
    re.IGNORECASE,
)


def forbidden_words(rule: str) -> Iterator[range]:
    """The characters of each."""
    return (range(*match.span(match.lastindex or 0)) for match in _PROHIBITION.finditer(rule))
