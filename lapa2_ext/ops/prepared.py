"""A call that is checked and planned once, and then launched for each of a model's layers."""

from collections.abc import Callable

from torch import Tensor

from lapa2_ext.ops import attention, backends, kernels, triton_backend
from lapa2_ext.ops.inputs import Inputs, LayerTensors, check
from lapa2_ext.ops.lowering import Backend

# Writes the output to a tensor of q's shape, with any strides but the last. The layer's tensors
# must have the shapes, strides and dtypes of those that it was prepared for.
Prepared = Callable[[LayerTensors, Tensor], object]


def repeatable(x: Inputs) -> Callable[[LayerTensors], tuple[Tensor, Tensor]]:
    """As `call_op`, for the calls whose tensors have the shapes and dtypes of these."""
    run: Backend = attention.call_op
    if not attention.is_watched(x):
        check(x)
        if (run := backends.choose(x)) is kernels.attend:
            launch = kernels.launcher(x)
            return lambda own: launch(own, None)
    return lambda own: run(x._replace(**own._asdict()))


def prepare(x: Inputs) -> Prepared:
    """On a GPU it needs a kernel, since PyTorch would copy a server's cache in every layer."""
    check(x)
    kernel = backends.kernel_for(x)
    if kernel is triton_backend:
        return triton_backend.Launch(x)
    if kernel is kernels and x.q.shape[2] == 1:  # so the output is contiguous
        return kernels.launcher(x)
    if isinstance(kernel, str) and x.q.is_cuda:
        raise RuntimeError(f"no kernel can serve on {x.q.device}: {kernel}")
    backend = backends.choose(x)
    return lambda own, out: out.copy_(backend(x._replace(**own._asdict()))[0])
