"""`lapa2 doctor`."""

import platform
from importlib.metadata import version

import typer

import lapa2_ext


def doctor() -> None:
    """Show the build, and each device's backend and self-check.

    Exits with 1 if a kernel fails its self-check.
    """
    import torch

    from lapa2_ext.ops import kernels, self_check, triton_backend

    def show(name: str, value: object) -> None:
        print(f"{name:<14}{value}")

    show("lapa2_ext", lapa2_ext.__version__)
    show("Python", platform.python_version())
    show("torch", torch.__version__)
    show("transformers", version("transformers"))
    module = kernels.extension()
    if isinstance(module, str):
        show("build", f"none: {module}")
    else:
        show("build", f"C++ by {module.compiler}")
        show("CPU kernel", module.cpu)
        show("CUDA kernel", module.cuda or "not built: nvcc was missing, unusable or switched off")

    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    failed = False
    for device in (torch.device("cpu"), *gpus):
        name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
        print(f"\n{device}{name}")
        candidates = {f"{device.type} kernel": kernels}
        candidates |= {"Triton": triton_backend} if device.type == "cuda" else {}
        obstacles = {name: x.device_obstacle(device) for name, x in candidates.items()}
        usable = [name for name in candidates if not obstacles[name]]
        if not usable:
            show("  backend", f"PyTorch, because {'; '.join(map(str, obstacles.values()))}")
            continue
        verdicts = (
            self_check.failure(candidates[usable[0]], device, dtype, size)
            for dtype in kernels.DTYPES
            for size in (64, 128)
        )
        failure = next(filter(None, verdicts), None)
        because = next((f", because {x}" for x in obstacles.values() if x), "")
        chosen = usable[0] + (because if usable[0] == "Triton" else "")
        show("  backend", f"{[*usable, 'PyTorch'][1]}, as a fallback" if failure else chosen)
        show(
            "  self-check", failure or "passed: the kernel agrees with PyTorch in all three dtypes"
        )
        failed |= failure is not None
    if not gpus:
        print("\ncuda")
        show("  backend", "none: torch sees no GPU")
        show("  self-check", "not run")
    raise typer.Exit(int(failed))
