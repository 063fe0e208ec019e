"""`lapa2 doctor`."""

import itertools
import platform
from importlib.metadata import version
from types import ModuleType
from typing import TYPE_CHECKING

import typer

import lapa2_ext

if TYPE_CHECKING:
    import torch


def doctor() -> None:
    """Show the build, and each device's kernels and their self-checks.

    Exits with 1 if a kernel fails its self-check.
    """
    import torch

    from lapa2_ext.ops import backends, kernels

    _show("lapa2_ext", lapa2_ext.__version__)
    _show("Python", platform.python_version())
    _show("torch", torch.__version__)
    _show("transformers", version("transformers"))
    module = kernels.extension()
    if isinstance(module, str):
        _show("build", "none")
    else:
        _show("build", f"C++ by {module.compiler}")
        _show("CPU kernel", module.cpu)
        _show("CUDA kernel", module.cuda or "not built: nvcc was missing, unusable or switched off")

    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    failed = False
    for device in (torch.device("cpu"), *gpus):
        card = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
        print(f"\n{device}{card}")
        _show("  backend", backends.describe(device))
        for backend, name in backends.candidates(device).items():
            if backend.device_obstacle(device) is None:
                failure = _failure(backend, device)
                passed = f"passed: {name} agrees with PyTorch in all three dtypes"
                _show("  self-check", f"{name} is not used: {failure}" if failure else passed)
                failed |= failure is not None
    if not gpus:
        print("\ncuda")
        _show("  backend", "none: torch sees no GPU")
        _show("  self-check", "not run")
    raise typer.Exit(int(failed))


def _show(name: str, value: object) -> None:
    print(f"{name:<14}{value}")


def _failure(backend: ModuleType, device: "torch.device") -> str | None:
    """Triton is also checked on packed prefills, which it runs in vLLM."""
    from lapa2_ext.ops import kernels, self_check, triton_backend

    forms = [*itertools.starmap(self_check.Form, itertools.product(kernels.DTYPES, (64, 128)))]
    if backend is triton_backend:
        forms += [form._replace(is_decode=False, is_packed=True) for form in forms]
    return next(filter(None, (self_check.failure(backend, device, x) for x in forms)), None)
