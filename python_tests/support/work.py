"""The work that code would give a GPU, counted on meta tensors."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_ALLOCATIONS = ("empty", "new_empty", "empty_like", "_unsafe_view")


class Work(TorchDispatchMode):
    """Launches, the bytes that they write, and the most bytes that new tensors hold at once."""

    def __init__(self):
        super().__init__()
        self.launches, self.written, self.scratch, self._held = [], 0, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        tensors = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.is_meta and x.numel()]
        if func.is_view or not tensors:
            return result
        if name not in _ALLOCATIONS:
            self.launches.append(name)
            self.written += sum(x.nbytes for x in tensors)
        for x in () if func._schema.is_mutable or name == "_unsafe_view" else tensors:
            self._hold(x.nbytes)
            weakref.finalize(x.untyped_storage(), self._hold, -x.nbytes)
        return result

    def _hold(self, size):
        self._held += size
        self.scratch = max(self.scratch, self._held)
