"""Which models and options can be steered: every refusal, and the quirks of single families."""

import contextlib
import math
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from transformers.cache_utils import DynamicCache

from lapa2_ext import overrides
from lapa2_ext.hf import models
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.windows import layer_windows
from lapa2_ext.prompts.replies import end_of_turn

# The last holds nothing, for a layer that reads another's keys and values.
_PLAIN_CACHES = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
_UNSUPPORTED = {
    "token_healing": "it tokenizes the prompt again, which moves the span",
    "custom_generate": "a custom loop may run passes that steering never sees",
}

_turns: weakref.WeakKeyDictionary[Model, AbstractContextManager[Any]] = weakref.WeakKeyDictionary()


def require_decoder(model: Model) -> None:
    base = models.base_of(model)
    name = type(base).__name__
    if base.config.is_encoder_decoder:
        raise ValueError(f"{name} is an encoder-decoder model; LaPA² needs a decoder-only one")
    if not base.can_generate():
        raise ValueError(f"{name} cannot generate; load it with AutoModelForCausalLM")


def require_steerable(model: Model) -> None:
    require_decoder(model)
    if not _uses_attention_interface(model):
        raise ValueError(
            f"{type(models.base_of(model)).__name__} cannot be steered: "
            "its layers do not use the attention interface of transformers"
        )
    if any("compressed" in kind for kind in models.attention_layers(model).values()):
        raise ValueError(
            f"{type(models.base_of(model)).__name__} cannot be steered: "
            "its compressed attention merges tokens, so a span has no keys of its own"
        )


def _uses_attention_interface(model: Model) -> bool:
    return _imports(model, "ALL_ATTENTION_FUNCTIONS")


def _imports(model: Model, name: str) -> bool:
    """Whether the source of any of its modules has this name, which shows what the model uses."""
    kinds = {type(module) for module in models.base_of(model).modules()}
    return any(hasattr(sys.modules.get(kind.__module__), name) for kind in kinds)


def require_known(model: Model, ids: Iterable[int]) -> None:
    table = models.base_of(model).get_input_embeddings()
    if (token := max(ids, default=0)) >= getattr(table, "num_embeddings", math.inf):
        raise ValueError(
            f"the tokenizer gives the token {token}, but the model's vocabulary ends at "
            f"{table.num_embeddings - 1}; use the model's own tokenizer, or resize its embeddings"
        )


def require_supported(model: Model, options: dict[str, Any]) -> None:
    for name, reason in _UNSUPPORTED.items():
        if models.generation_setting(model, options, name):
            raise ValueError(f"{name} cannot be steered: {reason}")
    if models.generation_setting(model, options, "cache_implementation") == "paged":
        raise ValueError(
            "a paged cache cannot be steered: continuous batching has its own attention"
        )


def with_end_of_turn(
    model: Model, tokenizer: PreTrainedTokenizerBase, options: dict[str, Any]
) -> dict[str, Any]:
    """What to change in the options of a chat, if the model's own end tokens lack the template's.
    The caller's stay as they are, and a model without any takes only its tokenizer's."""
    own, token = models.token_list(model.generation_config.eos_token_id), end_of_turn(tokenizer)
    ends = models.token_list(models.generation_setting(model, options, "eos_token_id"))
    if token is None or token in ends or "eos_token_id" in options or ends != own:
        return {}
    return {"eos_token_id": [*ends, token]} if ends or token == tokenizer.eos_token_id else {}


def unsupported_reason(model: Model) -> str | None:
    """Why the engine cannot drive this model, or None if it can."""
    base, config = models.base_of(model), models.text_config(model)
    name, adapter = type(base).__name__, getattr(model, "active_peft_config", None)
    if not (_uses_attention_interface(base) and base.is_backend_compatible()):
        return f"{name} does not support custom attention functions"
    if not models.takes_positions(base):
        return f"{name} takes no position_ids"
    kinds = {type(layer).__name__ for layer in DynamicCache(config=config).layers}
    if getattr(base, "_is_stateful", False) or kinds - _PLAIN_CACHES:
        return f"{name} keeps a state beyond keys and values"
    if adapter and (
        adapter.is_prompt_learning
        or adapter.peft_type == "XLORA"
        or getattr(adapter, "alora_invocation_tokens", None)
    ):
        return "its PEFT adapter prepares each pass itself"
    return None


def require_guidable(model: Model) -> None:
    """Like the engine, guidance needs a pass that depends on keys and values alone."""
    if reason := unsupported_reason(model):
        raise ValueError(f"guidance cannot run, because {reason}")


def unsupported_length(model: Model, slots: int) -> str | None:
    """LongRoPE changes every key's rotation at one length, and Phi-3 then rebuilds its cache.
    Moshi's window is in its cache alone, and ours keeps all keys."""
    if slots > (switch := _rope_switch(model)):
        return f"the model changes its position encoding after {switch} tokens"
    window = min(filter(None, layer_windows(model).values()), default=slots)
    if slots > window and not any(_imports(model, name) for name in _WINDOW_MASKS):
        return f"the model's cache drops keys after {window} tokens, which its mask does not"
    return None


def _rope_switch(model: Model) -> int:
    """The length past which LongRoPE or dynamic scaling changes the rotary frequencies."""
    config = models.text_config(model)
    switches = [
        rope.get("original_max_position_embeddings")
        if rope.get("rope_type") == "longrope"
        else rope.get("rope_type") == "dynamic" and config.max_position_embeddings
        for rope in models.rope_settings(model)
    ]
    return int(min(filter(None, switches), default=sys.maxsize))


def frequencies_at(model: Model, length: int) -> int:
    """A number that is the same for two texts whose keys turn at the same frequencies."""
    if length <= _rope_switch(model):
        return 0
    is_dynamic = any(x.get("rope_type") == "dynamic" for x in models.rope_settings(model))
    return length if is_dynamic else 1


@contextlib.contextmanager
def taking_turns(model: Model) -> Iterator[None]:
    """Around a call. It leaves its state in a model whose frequencies change, and in a PEFT model
    with virtual tokens. So it starts from a fresh state, and other threads wait."""
    if not models.prompt_adapter(model) and _rope_switch(model) == sys.maxsize:
        yield
        return
    with overrides.lock:
        turn = _turns.setdefault(models.base_of(model), threading.RLock())
    with turn:
        for module in model.modules():  # dynamic scaling keeps the frequencies of its longest text
            for name in [x for x in vars(module) if x.endswith("max_seq_len_cached")]:
                kind = name.removesuffix("max_seq_len_cached")
                if getattr(module, name) > getattr(module, "original_max_seq_len", math.inf):
                    setattr(module, f"{kind}inv_freq", getattr(module, f"{kind}original_inv_freq"))
                    setattr(module, name, module.original_max_seq_len)
        yield


def padded_slots(model: Model) -> int:
    """The widest batch in which no row's length changes another's logits. LongRoPE looks at the
    longest row, and Llama 4 scales a query by its slot."""
    config = models.text_config(model)
    scales = getattr(config, "attn_temperature_tuning", False) and config.floor_scale
    limits = _rope_switch(model), scales or sys.maxsize
    return int(min(limits)) if takes_padding(model) else 0


def takes_padding(model: Model) -> bool:
    """Within `masking_padding`. Padding shifts positions that a model counts itself, and the blocks
    and ties of a sparse choice of keys. It also enters a recurrent state, unless masked there."""
    base, kinds = models.base_of(model), models.attention_layers(model).values()
    lacks_attention = len(kinds) < models.chosen_layers(model, None).total
    is_recurrent = lacks_attention or getattr(base, "_is_stateful", False)
    return (
        models.takes_positions(base)
        and "indexed_attention" not in kinds
        and (
            not is_recurrent
            or _imports(model, "create_recurrent_attention_mask")
            or bool(_leaking_blocks(model))
        )
    )


def masking_padding(model: Model) -> AbstractContextManager[None]:
    """RecurrentGemma restarts its state at position 0, but its convolution reads the padding."""

    @contextlib.contextmanager
    def hooks() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for block in _leaking_blocks(model):
                stack.enter_context(_zeroing_padding(block))
            yield

    return overrides.shared(models.base_of(model), "padding", hooks)


def _leaking_blocks(model: Model) -> list[nn.Module]:
    return [x for x in model.modules() if type(x).__name__ == "RecurrentGemmaRecurrentBlock"]


@contextlib.contextmanager
def _zeroing_padding(block: Any) -> Iterator[None]:
    positions: list[Tensor] = []

    def remember(_: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        positions[:] = [named["position_ids"] if "position_ids" in named else args[1]]

    def zero(_: nn.Module, args: object, out: Tensor) -> Tensor:
        starts = (positions[0] == 0).cumsum(dim=1)  # padding lies before the last position 0
        return out * (starts == starts[:, -1:])[..., None]

    with (
        block.register_forward_pre_hook(remember, with_kwargs=True),
        block.linear_x.register_forward_hook(zero),
    ):
        yield
