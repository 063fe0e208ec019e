"""The comparison with PyTorch that a kernel must pass before `backend="auto"` trusts it."""

import torch

from lapa2_ext.ops import kernels, pytorch
from lapa2_ext.ops.inputs import Inputs

# For the 16-bit types, a few units in the last place of an output near 2.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}

_verdicts: dict[tuple[torch.device, torch.dtype, int], str | None] = {}


def failure(device: torch.device, dtype: torch.dtype, size: int) -> str | None:
    """How the kernel for this dtype and head size is wrong on `device`, or None if it is right.

    The first call for each waits for the device. Later ones return the remembered verdict.
    """
    key = (device, dtype, size)
    if key not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "the kernel's first use fell inside a CUDA graph capture; warm up before it"
        # The short cache takes one launch, and the long one is split and merged.
        _verdicts[key] = _compare(_sample(70, dtype, size), device) or _compare(
            _sample(800, dtype, size), device
        )
    return _verdicts[key]


def _sample(keys: int, dtype: torch.dtype, size: int) -> Inputs:
    generator = torch.Generator("cpu").manual_seed(0)  # leaves the user's random state alone
    with torch.device("cpu"):
        q, k, v = (
            torch.randn(2, heads, positions, size, generator=generator, dtype=torch.float32)
            for heads, positions in ((6, 1), (2, keys), (2, keys))
        )
        return Inputs(
            (2 * q).to(dtype),  # peaked: a flat softmax would let a broken kernel pass
            k.to(dtype),
            v.to(dtype),
            spans=torch.tensor([[[1, 4], [2, 30]], [[9, 20], [40, keys]]], dtype=torch.int32),
            bias=5 * torch.rand(2, 6, 1, 2, generator=generator, dtype=torch.float32) - 1,
            key_mask=torch.arange(keys) >= torch.tensor([[0], [7]]),
            kv_len=torch.tensor([keys - 9, keys], dtype=torch.int32),
            return_share=True,
        )


def _compare(x: Inputs, device: torch.device) -> str | None:
    moved = Inputs._make(item.to(device) if isinstance(item, torch.Tensor) else item for item in x)
    try:
        results = [result.cpu() for result in kernels.attend(moved)]
    except torch.OutOfMemoryError:
        raise  # no verdict on the kernel
    except RuntimeError as error:
        return f"the kernel failed its self-check on {device}: {error}"
    # The reference runs on the CPU, where TF32 cannot blur it.
    for name, actual, expected in zip(("output", "share"), results, pytorch.attend(x), strict=True):
        error_size = (actual.float() - expected.float()).abs().max().item()
        if not error_size <= _TOLERANCES[x.q.dtype]:  # NaN fails too
            return (
                f"the kernel failed its self-check on {device}: in {x.q.dtype}, "
                f"its {name} differs from PyTorch's by {error_size:.2g}"
            )
    return None
