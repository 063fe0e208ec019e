"""Temporary changes to an object that threads share, each undone when its last user is done."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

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
        self._place = owner, name
        with lock:
            self.hidden, vars(owner)[name] = vars(owner).get(name), self
        undo = contextlib.ExitStack()
        undo.callback(self._remove, owner, name)
        return undo

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the owner gets its own method back. Ours would run the original."""
        owner, name = self._place
        return copy.deepcopy(unpatched(owner, name), memo)

    def _remove(self, owner: object, name: str) -> None:
        with lock:
            if self.hidden is None:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = self.hidden


def unpatched(owner: object, name: str) -> Any:
    """The method as it is without any `Override`."""
    method = vars(owner).get(name)
    while isinstance(method, Override):
        method = method.hidden
    return getattr(type(owner), name).__get__(owner) if method is None else method
