"""Temporary changes to a model, each undone when its last user is done."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import sdpa_mask

from lapa2_ext.hf import attention, masks
from lapa2_ext.hf.models import Model, base_of, text_config

lock = threading.RLock()
_users: dict[tuple[int, str], int] = {}
_undo: dict[tuple[int, str], contextlib.ExitStack] = {}


@contextlib.contextmanager
def shared(
    owner: object, name: str, patch: Callable[[], AbstractContextManager[Any]]
) -> Iterator[None]:
    """Hold `patch()` from its first user's entry to its last one's exit, in any order."""
    key = (id(owner), name)
    with lock:
        if key not in _users:
            undo = contextlib.ExitStack()
            undo.enter_context(patch())
            _users[key], _undo[key] = 0, undo
        _users[key] += 1
    try:
        yield
    finally:
        with lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                _undo.pop(key).close()


class Override(functools.partial[Any]):
    """A method of ours on one object, and not on its class."""

    hidden: Any  # what the object held under that name before, if anything

    def on(self, owner: object, name: str) -> contextlib.ExitStack:
        """It stays in place until the result is closed."""
        functools.update_wrapper(self, self.func, updated=())  # generate() reads signatures
        with lock:
            self.hidden, vars(owner)[name] = vars(owner).get(name), self
        undo = contextlib.ExitStack()
        undo.callback(self._remove, owner, name)
        return undo

    def _remove(self, owner: object, name: str) -> None:
        with lock:
            if self.hidden is None:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = self.hidden


def our_attention(model: Model) -> AbstractContextManager[None]:
    mask: Callable[..., Any]
    name, mask = attention.NAME, masks.mask
    config = text_config(model)
    # Given no mask, a model without SDPA may attend to later tokens, as does Doge in
    # transformers 5.17.
    if not base_of(model)._supports_sdpa or config.model_type == "doge":
        name, mask = f"{name}_masked", masks.explicit_mask
    return attention_of(config, name, attention.attention, mask)


def tuned_for_decoding(model: Model) -> AbstractContextManager[None]:
    """What the stock loop does after the prefill. On a GPU, a mixture of experts gets a product
    that is quicker for few tokens and does not wait for the device."""
    base = base_of(model)
    return shared(
        base, "decoding", getattr(base, "_optimize_model_for_decode", contextlib.nullcontext)
    )


def attention_of(
    config: PreTrainedConfig,
    name: str,
    function: Callable[..., Any],
    mask: Callable[..., Any] = sdpa_mask,
) -> AbstractContextManager[None]:
    """Route attention to `function`. The setting is the config's, which models may share."""

    def select(implementation: str | None) -> None:
        """The dict spares the sub-configs. Some configs that have none take only a name."""
        config._attn_implementation = {"": implementation} if config.sub_configs else implementation

    @contextlib.contextmanager
    def switch() -> Iterator[None]:
        AttentionInterface.register(name, function)
        AttentionMaskInterface.register(name, mask)  # without one, padding would be dropped
        previous = config._attn_implementation
        select(name)
        try:
            yield
        finally:
            select(previous)

    return shared(config, name, switch)
