"""Runs vLLM's GPU wheel on a CPU: the real engine, scheduler, cache, model runner and server, with
vLLM's Triton kernels in Triton's interpreter. That is slow, and is for tests and the demo alone."""

import logging
import os
import sys
import types

# Triton reads these when it is first imported, so the environment imports this file at start-up.
# With no visible device, vLLM keeps Triton although that has no driver.
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", VLLM_NO_USAGE_STATS="1")
os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # or each rank would need a NUMA node
# It prints a traceback for the video decoder, which a text model does without.
logging.getLogger("vllm.utils.import_utils").addFilter(lambda x: "torchcodec" not in x.getMessage())
# Qwen3.5's source imports torchvision, whose compiled ops do not load beside a torch without CUDA.
# A text model needs none of them.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")


def platform() -> str:
    return "lapa2_vllm_cpu.interpreted.Platform"
