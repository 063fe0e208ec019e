"""Temporary changes to a model, each undone when its last user is done."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from lapa2_ext.hf import attention
from lapa2_ext.hf.models import text_config

_lock = threading.Lock()
_users: dict[tuple[int, str], int] = {}
_undo: dict[tuple[int, str], contextlib.ExitStack] = {}


@contextlib.contextmanager
def shared(
    owner: object, name: str, patch: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """Hold `patch()` from its first user's entry to its last one's exit, in any order."""
    key = (id(owner), name)
    with _lock:
        if key not in _users:
            undo = contextlib.ExitStack()
            undo.enter_context(patch())
            _users[key], _undo[key] = 0, undo
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                _undo.pop(key).close()


@contextlib.contextmanager
def shadowed(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Replace a method on one object, not on its class."""
    attributes = vars(owner)
    previous = attributes.get(name)
    attributes[name] = method
    try:
        yield
    finally:
        attributes.pop(name, None)
        if previous is not None:
            attributes[name] = previous


def our_attention(model: Any) -> AbstractContextManager[None]:
    return attention_of(text_config(model), attention.NAME, attention.attention)


def attention_of(
    config: Any, name: str, function: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Route attention to `function`. The setting is the config's, which models may share."""

    @contextlib.contextmanager
    def switch() -> Iterator[None]:
        AttentionInterface.register(name, function)
        AttentionMaskInterface.register(name, sdpa_mask)  # without one, padding would be dropped
        previous = config._attn_implementation
        config._attn_implementation = {"": name}  # this form spares the sub-configs
        try:
            yield
        finally:
            config._attn_implementation = {"": previous}

    return shared(config, name, switch)
