"""Replaying a decode step on a CPU, as a CUDA graph does on a GPU.

One step of the model's own code is recorded as a list of torch's operations. Their tensors stay in
place, so later steps run that list, with none of the model's Python, no views and no allocations.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lapa2_ext import overrides
from lapa2_ext.control.schedules import Schedule, is_built_in
from lapa2_ext.engine.block_manager import Row
from lapa2_ext.engine.replay import DispatchMode, waits_for_device
from lapa2_ext.ops import attention

MOST_ROWS = 4  # the Python of a larger batch is a small part of its step, and its rows change often
LEAST_STEPS = 16  # a recording takes about so many to pay for itself
_EAGER_STEPS = 2  # in which the op checks its kernel, and many a short reply ends
_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr}  # they are not dispatched


def suits(rows: Sequence[Row], schedules: Sequence[Schedule]) -> bool:
    left = min(row.capacity - len(row.tokens) for row in rows)
    return len(rows) <= MOST_ROWS and left >= LEAST_STEPS and all(map(is_built_in, schedules))


def can_record(model: nn.Module) -> bool:
    """A hook or a user's own code must run in every step, since it may count or change things."""
    hooks = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
    is_plain = not (any(hooks) or torch.is_autocast_enabled("cpu"))
    return is_plain and all(map(_is_stock, model.modules()))


def _is_stock(module: nn.Module) -> bool:
    forward = overrides.unpatched(module, "forward")
    sources = type(module).__module__, getattr(forward, "__module__", None) or ""
    is_known = all(x.startswith(("torch.nn.", "transformers.")) for x in sources)
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    is_own = getattr(forward, "__func__", None) is type(module).forward
    return is_known and is_own and not has_hooks and not module.training


class Taped:
    """Stands for `step`, which must keep its state in tensors that it updates in place. Each call
    overwrites the tensor that the last one returned."""

    def __init__(self, step: Callable[[], Tensor], model: nn.Module) -> None:
        self._step, self._model, self._steps = step, model, 0
        self._recorded: tuple[list[Callable[[], object]], Tensor] | None = None

    def __call__(self) -> Tensor:
        if self._recorded is not None:
            calls, out = self._recorded
            for call in calls:
                call()
            return out
        self._steps += 1
        if self._steps != _EAGER_STEPS + 1 or not can_record(self._model):
            return self._step()
        with Tape() as tape, _HostReads(tape):
            out = self._step()
        self._recorded = (tape.calls, out) if tape.is_whole else None
        return out


class Tape(DispatchMode):
    """It is not whole if the Python between the operations has seen the values of a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self.is_whole = True

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is attention.OP:  # its checks and its choice of a backend need no replay
            with self:
                return attention.run_op(*args)
        result = func(*args, **kwargs)
        is_mutable, is_view, out_variant, out_names = _traits(func)
        results = [result] if isinstance(result, Tensor) else result
        if (
            not isinstance(results, list | tuple)
            or waits_for_device(func, args)
            or torch.Tag.inplace_view in func.tags
        ):
            self.is_whole = False
        elif func is torch.ops.aten.lift_fresh.default:  # a constant, which may be changed later
            self.calls.append(functools.partial(result.copy_, result.clone()))
        elif is_view and _shares_memory(results[0], args[0]):
            pass
        elif is_mutable and result is args[0]:
            self.calls.append(functools.partial(func, *args, **kwargs))
        elif out_variant and not types and not any(x.numel() for x in results[len(out_names) :]):
            outs = dict(zip(out_names, results, strict=False))
            self.calls.append(functools.partial(out_variant, *args, **kwargs, **outs))
        else:
            self.calls.append(functools.partial(_run_and_copy, results, func, args, kwargs))
        return result


class _HostReads(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._tape.is_whole &= func not in _READS
        return func(*args, **(kwargs or {}))


@functools.cache
def _traits(func: Any) -> tuple[bool, bool, Any, list[str]]:
    """Whether it works in place or may return a view, and its form that writes to given tensors."""
    schema = func._schema
    written = [x for x in schema.arguments if x.alias_info and x.alias_info.is_write]
    if func.namespace == "lapa2_kernels":  # where those tensors are optional
        return False, False, func, [x.name for x in written]
    is_view = func.is_view or func is torch.ops.aten._unsafe_view.default
    for variant in (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads()):
        outs = [x.name for x in variant._schema.arguments if x.is_out]
        others = [x for x in variant._schema.arguments if not x.is_out]
        if outs and len(outs) == len(schema.returns) and _form(others) == _form(schema.arguments):
            return bool(written), is_view, variant, outs
    return bool(written), is_view, None, []


def _form(arguments: list[Any]) -> list[tuple[str, str]]:
    return [(x.name, str(x.type)) for x in arguments]


def _shares_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def _run_and_copy(targets: Sequence[Any], func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    result = func(*args, **kwargs)
    for target, x in zip(targets, [result] if isinstance(result, Tensor) else result, strict=True):
        if target is not None:
            target.copy_(x)
