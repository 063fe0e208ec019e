"""The end of a `steer` block, for threads that outlive it.

A pipeline looks `model.generate` up long after its call began. If its thread gets there after the
block has ended, the text is unsteered, and nothing but a warning from here would tell.
"""

import contextlib
import functools
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from lapa2_ext.hf import patches
from lapa2_ext.hf.models import Model

_late: weakref.WeakKeyDictionary[Model, set[threading.Thread]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def replacing_generate(
    model: Model, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> Iterator[None]:
    """Within the block, `model.generate` is `wrap(model.generate)`."""
    with patches.lock:
        earlier, late = set(threading.enumerate()), _late.pop(model, set())
        patches.restore(model, "generate")
        stock = model.generate
        steered = patches.shadow(model, "generate", wrap(stock))
    try:
        yield
    finally:
        late |= {x for x in threading.enumerate() if _may_call(x, x in earlier, steered)}
        with patches.lock:
            _late[model] = late
            patches.shadow(model, "generate", functools.partial(_watch, model, stock))
            _stop_watching(model)


def _may_call(thread: threading.Thread, is_older: bool, steered: object) -> bool:
    """Older daemon threads are the helpers of libraries, unless they are in a pipeline."""
    if thread in (threading.current_thread(), threading.main_thread()):
        return False
    if is_older and thread.daemon:
        frame = sys._current_frames().get(thread.ident or 0)
        modules = (x.f_globals.get("__name__", "") for x, _ in traceback.walk_stack(frame))
        return frame is not None and any(x.startswith("transformers.pipelines") for x in modules)
    return getattr(thread, "_target", None) is not steered  # that one stays steered


def _watch(model: Model, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with patches.lock:
        is_late = threading.current_thread() in (late := _late.get(model, set()))
        late.discard(threading.current_thread())
        _stop_watching(model)
    if is_late:
        warnings.warn(
            "this thread outlived a steer() block, and its generate() now runs unsteered; "
            "lapa2_ext.steered gives a model that stays steered",
            stacklevel=2,
        )
    return stock(*args, **kwargs)


def _stop_watching(model: Model) -> None:
    """Restores `generate`, once no thread is left to watch."""
    if model in _late and not any(thread.is_alive() for thread in _late[model]):
        del _late[model]
        patches.restore(model, "generate")
