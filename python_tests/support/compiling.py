"""Triton without a GPU. It needs a process of its own, in which the interpreter is off."""

from lapa2_ext.ops import triton_backend


def pretend_gpu(capability, compiles=True):
    """Stands in for the driver, so that a launch stops short of running. Returns a dict that gets
    each variant that Triton asks for, with its kernel's name and its compiled code."""
    import triton
    from triton.backends.compiler import GPUTarget

    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

    def compile_variant(kernel, key, *args, **kwargs):
        code = stock_compile(kernel, key, *args, **kwargs) if compiles else None
        variants[kernel.__name__, key] = code
        return code

    variants, jit = {}, triton.JITFunction
    launch, stock_compile = jit.run, jit._do_compile
    jit.run = lambda *args, **options: launch(*args, **options | {"warmup": True})
    jit._do_compile = compile_variant
    triton.runtime.driver.set_active(Driver())
    triton_backend.target = lambda _: triton_backend.Target(400, divmod(capability, 10))
    return variants
