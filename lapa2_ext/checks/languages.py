"""The language of a reply, as py3langid tells it."""

import functools
from typing import Any

from lapa2_ext.checks.texts import nearest

NAMES = dict(
    pair.split(":")
    for pair in """ar:Arabic bn:Bengali cs:Czech da:Danish de:German el:Greek en:English es:Spanish
    fa:Persian fi:Finnish fr:French he:Hebrew hi:Hindi hu:Hungarian id:Indonesian it:Italian
    ja:Japanese ko:Korean nl:Dutch no:Norwegian pl:Polish pt:Portuguese ro:Romanian ru:Russian
    sv:Swedish th:Thai tr:Turkish uk:Ukrainian vi:Vietnamese zh:Chinese""".split()  # noqa: SIM905
)
_DOUBT = 3  # a few words may be so many times likelier in another language


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def code_of(given: str) -> str:
    """From a code such as fr or fr-CA, or from one of the `NAMES`."""
    by_name = {name.lower(): code for code, name in NAMES.items()}
    code = by_name.get(given.lower(), given.lower().replace("_", "-").partition("-")[0])
    if code not in NAMES and code not in _identifier().labels:
        hint = nearest(given, NAMES.values())
        raise ValueError(f"there is no language {given!r:.40}{hint}; write a code such as fr")
    return code


def is_written_in(code: str, text: str) -> bool:
    """Its rivals are the common languages alone, since a short text often resembles a rare one."""
    likelihoods = dict(_identifier().rank(text))
    return bool(_DOUBT * likelihoods[code] >= max(likelihoods[rival] for rival in NAMES))
