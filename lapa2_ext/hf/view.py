"""A second name for a model, under which some of its methods differ."""

import weakref
from collections.abc import Callable
from typing import Any

from lapa2_ext.hf.models import Model

_originals: weakref.WeakKeyDictionary[Model, Model] = weakref.WeakKeyDictionary()


def view_of(model: Model, **methods: Callable[..., Any]) -> Model:
    """It has the model's class by inheritance, and the very same attributes. Nothing is copied, so
    a change to the weights, an adapter or the device shows in both. `methods` get no `self`."""
    kind = type(model)
    members: dict[str, Any] = {name: _fixed(method) for name, method in methods.items()}
    members |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    view: Model = object.__new__(type(kind.__name__, (kind,), members))
    object.__setattr__(view, "__dict__", vars(model))
    _originals[view] = model
    return view


def original_of(model: Model) -> Model:
    return _originals.get(model, model)


def _fixed(method: Callable[..., Any]) -> property:
    """A property comes before an attribute, such as the `generate` of a `steer` block."""
    return property(lambda _: method)
