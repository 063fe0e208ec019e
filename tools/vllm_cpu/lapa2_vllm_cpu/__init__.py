"""Runs vLLM's GPU wheel on a CPU: the real engine, scheduler, cache, model runner and server, with
vLLM's Triton kernels in Triton's interpreter. That is slow, and is for tests and the demo alone."""

import os

# Triton reads these when it is first imported, so the environment imports this file at start-up.
# With no visible device, vLLM keeps Triton although that has no driver.
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", VLLM_NO_USAGE_STATS="1")


def platform() -> str:
    return "lapa2_vllm_cpu.interpreted.Platform"
