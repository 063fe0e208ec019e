"""A KV cache that the caller keeps from one `generate()` call to the next.

Keys and values depend on the steering under which they were computed, and a chat's next turn steers
other tokens than its last. So each call leaves a note on the cache, and the next one drops the
tokens from the first on which the two disagree. `generate()` then reads those again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from lapa2_ext.attention.metadata import Layers
from lapa2_ext.prompts.requests import Request

_NOTE = "lapa2_contents"
_KEYWORDS = ("cache", "past_key_values")
_CROPPABLE = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}


@dataclass(frozen=True)
class Contents:
    """What a call puts into its cache."""

    requests: Sequence[Request]
    layers: Layers
    real: Tensor  # bool [rows, the prompts' slots]
    ids: Tensor  # of those slots or the last of them, and later of the replies too
    first: int  # the slot of the first of the `ids`

    @classmethod
    def of(
        cls, requests: Sequence[Request], layers: Layers, real: Tensor, ids: Tensor
    ) -> "Contents":
        first, layers = real.shape[1] - ids.shape[1], layers._replace(rotations=None)
        return cls(requests, layers, real.cpu(), ids.cpu(), first)

    def __deepcopy__(self, memo: object) -> "Contents":
        """A copy of a user's schedule would no longer equal it."""
        return self

    def slots_alike(self, other: "Contents", held: int) -> int:
        """How many of the first `held` slots get the same keys and values under both."""
        if len(self.requests) != len(other.requests):
            return 0
        width = min(self.real.shape[1], other.real.shape[1])
        limits = [held, *_first_difference(self.real[:, :width], other.real[:, :width])]
        first = max(self.first, other.first)
        one, two = (x.ids[:, first - x.first :] for x in (self, other))
        width = min(one.shape[1], two.shape[1])
        limits += [first + x for x in _first_difference(one[:, :width], two[:, :width])]
        for ours, theirs, real in zip(self.requests, other.requests, self.real, strict=True):
            position = ours.steered_alike(theirs, self.layers.named == other.layers.named)
            limits += real.nonzero()[position : position + 1, 0].tolist()
        return min(limits)


def _first_difference(one: Tensor, two: Tensor) -> list[int]:
    return (one != two).any(dim=0).nonzero()[:1, 0].tolist()


def make_current(options: dict[str, Any], contents: Contents, virtual: int) -> None:
    """Before a call with these options. A cache with no note counts as unsteered."""
    if (cache := _cache_in(options)) is None:
        return
    held, note = int(cache.get_seq_length()), getattr(cache, _NOTE, None)
    plain = replace(contents, requests=[replace(x, spans=()) for x in contents.requests])
    kept = contents.slots_alike(note or plain, held)
    is_whole = options.get("inputs_embeds") is not None or contents.first == virtual
    if is_whole:
        kept = min(kept, contents.real.shape[1] - 1)  # the first logits need a token to come from
    if kept < held and is_whole and kept >= virtual:
        _shorten(cache, held, kept)
    elif kept < held and note is not None:
        raise ValueError(
            f"the cache holds tokens from {kept} on under another steering than this call's, so "
            "they must be read again; pass the input_ids of the whole text"
        )
    setattr(cache, _NOTE, replace(contents, requests=()))  # a stopped pass leaves uneven layers


def leave_note(options: dict[str, Any], out: Any, contents: Contents) -> None:
    """After the call, which returned `out`."""
    cache = _cache_in(options)
    if cache is None and isinstance(out, dict):
        cache = _cache_in(out)
    if cache is None:
        return
    sequences = getattr(out, "sequences", out)
    if len(sequences) != len(contents.ids):  # several samples of each prompt
        contents = replace(contents, requests=())
    setattr(cache, _NOTE, replace(contents, ids=sequences.to("cpu", torch.long, copy=True)))


def _cache_in(given: dict[str, Any]) -> Cache | None:
    return next((x for name in _KEYWORDS if isinstance(x := given.get(name), Cache)), None)


def _shorten(cache: Cache, held: int, kept: int) -> None:
    """A recurrent state and a window that has slid cannot go back, so they start afresh."""
    has_slid = any(held >= getattr(layer, "sliding_window", held + 1) for layer in cache.layers)
    if kept and not has_slid and {type(layer).__name__ for layer in cache.layers} <= _CROPPABLE:
        cache.crop(kept - held)
        return
    cache.reset()
    for layer in cache.layers:  # transformers 5.17 only fills them with zeros
        if isinstance(layer, DynamicLayer):
            layer.keys, layer.values, layer.is_initialized = None, None, False
