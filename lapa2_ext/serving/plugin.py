"""How vLLM comes to load our parts, and what it must not be running beside them."""

import functools
import os
import weakref
from importlib import metadata
from pathlib import Path
from typing import Any

from lapa2_ext.control import values

NAME = "lapa2"  # of our entry points, and of our key in requests and in vLLM's additional_config
BACKEND = "CUSTOM"  # a name of our own would not survive the trip to a spawned process
VERSION = "0.35"  # the seams that we use are internal to vLLM, and move
FLOAT8_CACHES = ("fp8", "fp8_e4m3")
CACHES = ("auto", "float16", "bfloat16", *FLOAT8_CACHES)

_BACKEND_CLASS = "lapa2_ext.serving.backend.Backend"
_PROCESSOR = "lapa2_ext.serving.requests:Requests"
_OURS = {"attention_backend": BACKEND, "scheduler_cls": "lapa2_ext.serving.scheduler.scheduler"}
_SPECULATORS = ("ngram", "ngram_gpu", "suffix")  # the others have attention layers of their own

_parents: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def register() -> None:
    """vLLM calls this in every process. It does nothing unless VLLM_PLUGINS names us."""
    if NAME not in os.environ.get("VLLM_PLUGINS", "").split(","):
        return
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum[BACKEND], _BACKEND_CLASS)
    _note_parents()


@functools.cache
def _note_parents() -> None:
    """vLLM shows an attention backend the attention layers, but not the model that they are in."""
    from torch.nn.modules.module import register_module_module_registration_hook

    def note(parent: Any, name: str, child: Any) -> None:
        if child is not None:
            _parents.setdefault(child, weakref.ref(parent))

    register_module_module_registration_hook(note)


def parent_of(module: Any) -> Any:
    return _parents[module]() if module in _parents else None


def outermost(module: Any) -> Any:
    while (parent := parent_of(module)) is not None:
        module = parent
    return module


def require_vllm() -> None:
    try:
        found = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise RuntimeError('serving needs vLLM; in a clone, run pip install ".[vllm]"') from None
    if not found.startswith(f"{VERSION}."):
        raise RuntimeError(f"serving needs vLLM {VERSION}, but {found} is installed")


def ask_for_plugin() -> None:
    """For this process and those that it starts. Whatever else would have loaded still does."""
    if not metadata.entry_points(group="vllm.endpoint_plugins", name=NAME):
        raise RuntimeError("vLLM cannot find our plugin; install lapa2_ext with pip")
    if (allowed := os.environ.get("VLLM_PLUGINS")) is None:
        groups = {x for x in metadata.entry_points().groups if x.startswith("vllm.")}
        groups.remove("vllm.endpoint_plugins")  # which load only by name
        allowed = ",".join(x.name for group in groups for x in metadata.entry_points(group=group))
    os.environ["VLLM_PLUGINS"] = ",".join(sorted({*allowed.split(","), NAME} - {""}))
    register()


def engine_arguments(
    given: dict[str, Any],
    boost: float | None,
    heads: str | os.PathLike[str] | None,
    file: Path | None = None,
) -> dict[str, Any]:
    """What to change in the `given` arguments of vLLM's engine."""
    for name, ours in _OURS.items():
        if given.get(name) not in (None, ours):
            raise ValueError(f"{name} cannot be chosen, since only ours keeps the bias")
    options = {
        "boost": values.optional_number("boost", boost),
        "heads": None if heads is None else str(Path(heads).resolve()),
        "file": file and str(file.resolve()),  # and not its settings, which vLLM would log
    }
    return _OURS | {
        "logits_processors": [*(given.get("logits_processors") or ()), _PROCESSOR],
        "additional_config": (given.get("additional_config") or {}) | {NAME: options},
    }


def require_supported(config: Any) -> None:
    """Raises for a VllmConfig under which a bias would be skipped, or its cache be shared."""
    from lapa2_ext.serving import hybrids

    model, parallel, drafts = config.model_config, config.parallel_config, config.speculative_config
    in_context = parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size
    cache = config.cache_config.cache_dtype
    refused = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": max(in_context) > 1,
        "dual-batch overlap": parallel.use_ubatching,
        "a model without attention": model.is_attention_free,
        "a model with latent attention (MLA)": model.use_mla,
        "an encoder-decoder model": model.is_encoder_decoder,
        "a diffusion model": model.is_diffusion,
        "a pooling model": model.runner_type != "generate",
        "skip_tokenizer_init": model.skip_tokenizer_init,
        f"a KV cache in {cache}; it takes {', '.join(CACHES)}": cache not in CACHES,
        "images that are attended to both ways; for text alone, pass --language-model-only": (
            model.is_mm_prefix_lm
        ),
        "kv_sharing_fast_prefill": config.cache_config.kv_sharing_fast_prefill,
        "a KV connector, which may share blocks by their tokens alone": config.kv_transfer_config,
        f"speculation by {drafts and drafts.method}": drafts and drafts.method not in _SPECULATORS,
        "adaptive verification": drafts and drafts.enable_adaptive_verification,
    }
    reason = next((name for name, is_on in refused.items() if is_on), None)
    if reason := reason or hybrids.unsupported_reason(config):
        raise ValueError(f"lapa2 cannot steer with {reason}")
