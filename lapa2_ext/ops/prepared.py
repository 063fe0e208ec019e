"""A call that is checked and planned once, and then launched for each of a model's layers."""

from collections.abc import Callable

from torch import Tensor

from lapa2_ext.ops import backends, kernels, triton_backend
from lapa2_ext.ops.inputs import Inputs, check

# Writes the output to a tensor of q's shape, with any strides but the last. The inputs may differ
# from those that it was prepared for only in the tensors that `triton_backend.Launch` names, and
# not in their shapes, strides or dtypes.
Prepared = Callable[[Inputs, Tensor], object]


def prepare(x: Inputs) -> Prepared:
    """On a GPU it needs a kernel, since PyTorch would copy a server's cache in every layer."""
    check(x)
    kernel = backends.kernel_for(x)
    if kernel is triton_backend:
        return triton_backend.Launch(x)
    if kernel is kernels and x.q.shape[2] == 1:  # so the output is contiguous
        return lambda x, out: kernels.attend(x, out=out)
    if isinstance(kernel, str) and x.q.is_cuda:
        raise RuntimeError(f"no kernel can serve on {x.q.device}: {kernel}")
    backend = backends.choose(x)
    return lambda x, out: out.copy_(backend(x)[0])
