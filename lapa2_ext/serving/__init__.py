"""Serving. `local/` is the server on our own engine, and the rest is steering in vLLM, whose
offline engine is `LLM`.

vLLM imports this package in each of its processes, so this file imports nothing.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name != "LLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lapa2_ext.serving.plugin import require_vllm

    require_vllm()
    from lapa2_ext.serving.offline import LLM

    return LLM
