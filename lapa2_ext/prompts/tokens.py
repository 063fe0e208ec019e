"""Between tokens and text, for tokenizers that split a character into bytes or move spaces."""

import bisect
import functools
import itertools
import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

CONTINUATION = range(0x80, 0xC0)  # the bytes that go on with a character of UTF-8
PARTIAL = "\ufffd"  # what a part of a character decodes to

_FALLBACK = re.compile(r"<0x(\w\w)>")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_CHUNK = 32  # tokens that are decoded at a time


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the text holds bytes that are not valid Unicode") from None
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def decode(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], special: bool = True) -> str:
    options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
    return str(tokenizer.decode(ids, **options))


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    added = {token: x.content for token, x in tokenizer.added_tokens_decoder.items() if x.special}
    return added | dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False))


def bytes_named(name: str) -> bytes:
    """Of a token that holds part of a character: a fallback byte, or one of byte-level BPE."""
    if fallback := _FALLBACK.fullmatch(name):
        return bytes.fromhex(fallback[1])
    return bytes(map(_BYTE_OF.__getitem__, name)) if {*name} <= _BYTE_OF.keys() else name.encode()


def anchor_of(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """A token to decode others after, since SentencePiece drops the space of a first one."""
    ones = (
        [token]
        for token in itertools.chain(encode(tokenizer, "1")[-1:], range(tokenizer.vocab_size))
    )
    return next((x for x in ones if decode(tokenizer, x, special=False).strip(f"{PARTIAL} \n")), [])


def new_text(
    tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], joins: bool, special: bool = False
) -> str:
    """What new tokens say. With `joins` they go on with a text, and so keep their first space."""
    before = anchor_of(tokenizer) * joins
    lead, text = (decode(tokenizer, x, special) for x in (before, [*before, *ids]))
    # One unfinished character spoils all the fallback bytes before it, so it is decoded apart.
    for cut in (1, 2, 3) if text.endswith(PARTIAL * 2) else ():
        if not (whole := decode(tokenizer, [*before, *ids[:-cut]], special)).endswith(PARTIAL):
            has_lost = whole != text.rstrip(PARTIAL) and whole.startswith(text.rstrip(PARTIAL))
            text = whole + PARTIAL * cut if has_lost else text
            break
    return text.removeprefix(lead)


def token_texts(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], joins: bool) -> list[str]:
    """What each new token says. A character of several tokens counts for the first of them."""
    before = anchor_of(tokenizer) * joins
    row = Decoded(tokenizer, [*before, *ids])
    stops = [0, *(row.characters_of(token).stop for token in range(len(before) + len(ids)))]
    edges = itertools.accumulate(stops[len(before) :], max)
    return [row.text[start:stop] for start, stop in itertools.pairwise(edges)]


class Decoded:
    """A row's text, and the characters that each token holds, in time linear in the length.

    A cut through a character may spoil the text far before it, so a row is decoded in chunks that
    end between characters, each after the chunk before it.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> None:
        self._tokenizer, self._ids = tokenizer, ids
        self._rest_of = functools.cache(self._rest_in)
        self._begun = functools.cache(self._count_begun)
        self._edges = [0]
        while (edge := self._edges[-1]) < len(ids):
            self._edges.append(self._between_characters(min(edge + _CHUNK, len(ids))))
        pieces = [self._piece(chunk, stop) for chunk, stop in enumerate(self._edges[1:])]
        self.text = "".join(pieces)
        self._offsets = [*itertools.accumulate(map(len, pieces), initial=0)]

    def tokens_of(self, characters: range) -> range:
        """The tokens that hold any of these characters."""
        first = self._fewest(characters.start + 1, whole=False) - 1
        return range(first, self._fewest(characters.stop, whole=True))

    def characters_of(self, token: int) -> range:
        return range(self._begun(token) - self._cuts(token), self._begun(token + 1))

    def _fewest(self, characters: int, whole: bool) -> int:
        """How many first tokens it takes to begin, or to complete, so many characters."""
        chunk = min(bisect.bisect_left(self._offsets, characters), len(self._edges) - 1)
        low, high = self._edges[max(chunk - 1, 0)], self._edges[chunk]
        return bisect.bisect_left(
            range(high), characters, low, key=lambda n: self._begun(n) - whole * self._cuts(n)
        )

    def _count_begun(self, tokens: int) -> int:
        """The characters that so many first tokens hold, in whole or in part."""
        if self._cuts(tokens) and _FALLBACK.fullmatch(self._rest_of(self._ids[tokens])):
            tokens = self._between_characters(tokens)
        chunk = bisect.bisect(self._edges, tokens) - 1
        return self._offsets[chunk] + len(self._piece(chunk, tokens))

    def _piece(self, chunk: int, stop: int) -> str:
        """The text of a chunk's tokens before `stop`."""
        context, start = self._edges[max(chunk - 1, 0)], self._edges[chunk]
        before, both = (decode(self._tokenizer, self._ids[context:x]) for x in (start, stop))
        return both[len(before) :]

    def _between_characters(self, position: int) -> int:
        """The first such place from here on. Past a chunk's length, the bytes are no UTF-8."""
        places = range(position, position + _CHUNK)
        return next(itertools.filterfalse(self._cuts, places), places.stop)

    def _cuts(self, position: int) -> bool:
        """Whether a cut before this token goes through a character."""
        return 0 < position < len(self._ids) and bool(self._rest_of(self._ids[position]))

    def _rest_in(self, token: int) -> str:
        """The token's name, if it begins with the rest of a character."""
        if not decode(self._tokenizer, [token]).startswith(PARTIAL):
            return ""
        name: str = self._tokenizer.convert_ids_to_tokens(token)
        return name * (bytes_named(name)[0] in CONTINUATION)
