"""Without a GPU, a tape of a step's ATen calls stands in for a CUDA graph: it too repeats the same
calls on the same memory, and so freezes whatever Python decided."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Tape(TorchDispatchMode):
    """A capture runs nothing, so this undoes its writes."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            self.overwritten.append((args[0], args[0].clone()))
        self.calls.append((func, args, kwargs or {}, func(*args, **kwargs or {})))
        return self.calls[-1][-1]

    def capture(self, step):
        self.calls.clear()
        with self:
            out = step()
        while self.overwritten:
            torch.Tensor.copy_(*self.overwritten.pop())
        return lambda: self.replay(out), out

    def replay(self, out):
        fresh = {}
        for func, args, kwargs, result in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda x: fresh.get(x, x), (args, kwargs))
            pairs = zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True)
            fresh.update({old: new for old, new in pairs if torch.is_tensor(old)})
        out.copy_(fresh.get(out, out))
