"""When two texts are the same to a reader. Bans and checks both go by this."""

import difflib
import unicodedata
from collections.abc import Iterable

import regex

_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")  # such as a soft hyphen
_VARIANT = regex.compile(r"[[\p{L}\p{Nd}\p{P}\uff00-\uffef]--\p{ASCII}]+", regex.V1)
_SPACES = regex.compile(r"\s+")
_APOSTROPHES, _QUOTES, _HYPHENS = (
    "\u2018\u2019\u02bc",
    "\u201c\u201d\u201e",
    "\u2010\u2012\u2013\u2212",
)
_TYPED = str.maketrans(
    dict.fromkeys(_APOSTROPHES, "'") | dict.fromkeys(_QUOTES, '"') | dict.fromkeys(_HYPHENS, "-")
)


def nearest(word: object, known: Iterable[str]) -> str:
    """For an error's message: the known word that this one may stand for, if there is any."""
    by_lower = {name.lower(): name for name in known}
    found = difflib.get_close_matches(str(word)[:100].lower(), by_lower, n=1)
    return f" (did you mean {by_lower[found[0]]}?)" if found and by_lower[found[0]] != word else ""


def folded(text: str) -> str:
    """The same for all cases, Unicode forms, kinds of white space and typographies.

    Letters stay composed, so a syllable of Hangul is no start of another. A symbol stays a symbol:
    the trade mark sign is not the letters "tm".
    """
    if not text.isascii():
        text = _VARIANT.sub(lambda x: unicodedata.normalize("NFKC", x[0]), _INVISIBLE.sub("", text))
        text = unicodedata.normalize("NFD", text).casefold().replace("i\u0307", "i")
        text = unicodedata.normalize("NFC", text).replace("\u0131", "i").translate(_TYPED)
    return str(_SPACES.sub(" ", text.lower()))
