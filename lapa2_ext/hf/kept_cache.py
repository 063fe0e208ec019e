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
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from lapa2_ext.attention.layers import Layers
from lapa2_ext.hf import models, support
from lapa2_ext.hf.models import Model
from lapa2_ext.prompts.requests import Action, Request, first_difference

_NOTE, _NOTE_VERSION = "lapa2_contents", 1
_KEYWORDS = ("cache", "past_key_values")
_CROPPABLE = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
_DRAFTS = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")


@dataclass(frozen=True)
class Contents:
    """What a call puts into its cache. The fields are plain data, so `torch.load` opens a note."""

    actions: list[list[Action]]  # of each row; empty if the cache is of no use to another call
    frequencies: int  # as `support.frequencies_at` names them
    attention_mask: Tensor  # bool [rows, the prompts' slots]
    ids: Tensor  # of those slots or the last of them, and later of the replies too
    first: int  # the slot of the first of the `ids`

    @classmethod
    def of(
        cls,
        model: Model,
        requests: Sequence[Request],
        layers: Layers,
        attention_mask: Tensor,
        ids: Tensor,
    ) -> "Contents":
        own = (request.actions(outlasts_call=True) for request in requests)
        actions = [[(first, f"{how} in {layers.named}") for first, how in row] for row in own]
        frequencies = support.frequencies_at(model, int(attention_mask.sum(dim=1).max()))
        return cls(
            actions,
            frequencies,
            attention_mask.cpu(),
            ids.cpu(),
            attention_mask.shape[1] - ids.shape[1],
        )

    def slots_alike(self, other: "Contents", held: int) -> int:
        """How many of the first `held` slots get the same keys and values under both."""
        if (len(self.actions), self.frequencies) != (len(other.actions), other.frequencies):
            return 0
        first = max(self.first, other.first)
        limits = [held, *_first_unequal(self.attention_mask, other.attention_mask)]
        one, two = (x.ids[:, first - x.first :] for x in (self, other))
        limits += [first + x for x in _first_unequal(one, two)]
        for ours, theirs, attention_mask in zip(
            self.actions, other.actions, self.attention_mask, strict=True
        ):
            position = first_difference(ours, theirs)
            limits += attention_mask.nonzero()[position : position + 1, 0].tolist()
        return min(limits)


def _first_unequal(one: Tensor, two: Tensor) -> list[int]:
    width = min(one.shape[1], two.shape[1])
    return (one[:, :width] != two[:, :width]).any(dim=0).nonzero()[:1, 0].tolist()


def make_current(model: Model, options: dict[str, Any], contents: Contents) -> None:
    """Before a call with these options. A cache with no note counts as unsteered."""
    if (cache := _cache_in(options)) is None:
        return
    held, note = int(cache.get_seq_length()), _note_on(cache)
    plain = [list[Action]() for _ in contents.actions]
    unseen = replace(contents, actions=plain, frequencies=support.frequencies_at(model, held))
    kept, virtual = contents.slots_alike(note or unseen, held), models.virtual_tokens(model)
    rows = len(contents.attention_mask) * _copies(model, options)
    keys = (x for layer in cache.layers if (x := getattr(layer, "keys", None)) is not None)
    has_other_rows = any(x.dim() > 1 and len(x) != rows for x in keys)
    # With drafts, the first pass of transformers reads all of its `input_ids`.
    if has_other_rows or any(models.generation_setting(model, options, x) for x in _DRAFTS):
        kept = 0
    is_whole = options.get("inputs_embeds") is not None or contents.first == virtual
    if is_whole:
        kept = min(
            kept, contents.attention_mask.shape[1] - 1
        )  # the first logits need a token to come from
    if (kept < held or has_other_rows) and is_whole and kept >= virtual:
        _shorten(cache, held, kept, has_other_rows)
    elif kept < held and note is not None:
        raise ValueError(
            f"the cache holds tokens from {kept} on under another steering than this call's, so "
            "they must be read again; pass the input_ids of the whole text"
        )
    _write_note(cache, replace(contents, actions=[]))  # a stopped pass leaves uneven layers


def leave_note(model: Model, options: dict[str, Any], out: Any, contents: Contents) -> None:
    """After the call, which returned `out`."""
    cache = _cache_in(options)
    if cache is None and isinstance(out, dict):
        cache = _cache_in(out)
    if cache is None:
        return
    ids = getattr(out, "sequences", out).to("cpu", torch.long, copy=True)
    longest = (
        int(contents.attention_mask.sum(dim=1).max()) + ids.shape[1] - contents.ids.shape[1] - 1
    )
    if (
        _copies(model, options) > 1
        or support.frequencies_at(model, longest) != contents.frequencies
    ):
        contents = replace(contents, actions=[])
    _write_note(cache, replace(contents, ids=ids))


def _copies(model: Model, options: dict[str, Any]) -> int:
    """The cache's rows for each prompt. Those of beams are not the texts that a call returns."""
    names = "num_beams", "num_return_sequences"
    return max(int(models.generation_setting(model, options, x) or 1) for x in names)


def _write_note(cache: Cache, contents: Contents) -> None:
    setattr(cache, _NOTE, vars(contents) | {"format_version": _NOTE_VERSION})


def _note_on(cache: Cache) -> Contents | None:
    if (note := getattr(cache, _NOTE, None)) is None:
        return None
    if not isinstance(note, dict) or note.get("format_version") != _NOTE_VERSION:
        return Contents([], 0, torch.empty(0), torch.empty(0), 0)  # another release's: read again
    return Contents(**{name: x for name, x in note.items() if name != "format_version"})


def _cache_in(given: dict[str, Any]) -> Cache | None:
    return next((x for name in _KEYWORDS if isinstance(x := given.get(name), Cache)), None)


def _shorten(cache: Cache, held: int, kept: int, has_other_rows: bool) -> None:
    """A recurrent state and a window that has slid cannot go back, so they start afresh."""
    has_slid = any(held >= getattr(layer, "sliding_window", held + 1) for layer in cache.layers)
    if kept and not has_slid and {type(layer).__name__ for layer in cache.layers} <= _CROPPABLE:
        cache.crop(kept - held)
        return
    cache.reset()  # which leaves zeros in the former shape, except in recent dynamic layers
    for layer in cache.layers:
        if isinstance(layer, DynamicLayer) or (has_other_rows and isinstance(layer, StaticLayer)):
            layer.keys, layer.values, layer.is_initialized = None, None, False
        for name in ("is_conv_states_initialized", "is_recurrent_states_initialized"):
            if has_other_rows and (flags := getattr(layer, name, None)):
                setattr(layer, name, isinstance(flags, dict) and dict.fromkeys(flags, False))
