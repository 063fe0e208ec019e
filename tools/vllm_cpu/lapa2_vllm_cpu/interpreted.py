"""vLLM's CPU platform, less all that needs the compiled code of its CPU wheel."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        pass

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        config.parallel_config.worker_cls = "lapa2_vllm_cpu.worker.Worker"
        config.scheduler_config.async_scheduling = False
        config.compilation_config.custom_ops = ["none"]
        config.compilation_config.cudagraph_capture_sizes = []
        config.kernel_config.enable_jit_warmup = False

    @classmethod
    def update_block_size_for_backend(cls, config: Any) -> None:
        if config.model_config is not None and config.model_config.is_hybrid:
            super().update_block_size_for_backend(config)  # to hold a recurrent state

    @classmethod
    def get_attn_backend_cls(cls, selected: Any, *args: Any, **kwargs: Any) -> str:
        stock = "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
        return selected.get_path() if selected else stock

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return (
            "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
        )
