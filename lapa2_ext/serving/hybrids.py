"""Models that have recurrent or convolutional layers beside attention. Only attention is steered.

vLLM caches a recurrent state under the hash of the block at which it ends, and that hash covers all
the steering up to there. So the prefix cache needs nothing further.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

# By `model_type`. Each has been tested against the eager oracle, or differs only in its MLP.
FAMILIES = (
    *("granitemoehybrid", "lfm2", "lfm2_moe", "nemotron_h"),
    *("qwen3_5_text", "qwen3_5_moe_text"),
)

batch_slots: np.ndarray[Any, Any] | None = None  # of the requests in the step that is being built


def unsupported_reason(config: Any) -> str | None:
    model = config.model_config
    if not model.is_hybrid:
        return None
    if (family := model.hf_text_config.model_type) not in FAMILIES:
        return f"a hybrid model of type {family}, since only {', '.join(FAMILIES)} are tested"
    if config.speculative_config:
        return "speculation on a hybrid model, which has not been tested"
    return None


@functools.cache
def note_batches() -> None:
    """For a hybrid, vLLM does not tell an attention backend which requests are in the batch."""
    from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

    stock = MambaHybridModelState.prepare_attn

    @functools.wraps(stock)
    def prepare_attn(state: Any, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        global batch_slots
        batch_slots = input_batch.idx_mapping_np
        try:
            return stock(state, input_batch, *args, **kwargs)
        finally:
            batch_slots = None

    MambaHybridModelState.prepare_attn = prepare_attn


@contextlib.contextmanager
def with_equal_inputs(blocks: Iterable[nn.Module]) -> Iterator[None]:
    """For a probe. In a pass without a cache, a recurrent layer's output may be anything. So each
    attention block gets one fixed vector in its place, for every token."""

    def replace(block: nn.Module, args: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if (states := named.get("hidden_states")) is None:
            raise ValueError(f"lapa2 cannot probe the rotary encoding of {type(block).__name__}")
        generator = torch.Generator("cpu").manual_seed(0)
        vector = torch.randn(states.shape[-1], generator=generator, device="cpu").to(states)
        return args, named | {"hidden_states": vector.expand_as(states).contiguous()}

    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(replace, with_kwargs=True))
        yield
