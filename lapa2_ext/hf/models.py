"""What steering must know about a model: its wrappers, its limits and its layers."""

import inspect
import math
import operator
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from lapa2_ext.attention.metadata import Layers
from lapa2_ext.control.schedules import stand_in_among

if TYPE_CHECKING:
    from peft import PeftModel

Model: TypeAlias = "PreTrainedModel | PeftModel"

_PREPARED = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "cache" if "cache" in _PREPARED else "past_key_values"  # the keyword of `forward`
_WITHOUT_ATTENTION = {"linear_attention", "mamba", "recurrent", "conv", "moe", "mlp"}


def without_compile(model: Model) -> Model:
    """torch.compile's wrapper hands `generate` to the model inside it."""
    return getattr(model, "_orig_mod", model)


def base_of(model: Model) -> PreTrainedModel:
    """The transformers model, from inside any PEFT wrapper."""
    for module in model.modules() if hasattr(model, "modules") else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"model must be a transformers or PEFT model, not {type(model).__name__}")


def text_config(model: Model) -> PreTrainedConfig:
    return base_of(model).config.get_text_config(decoder=True)


def prompt_adapter(model: Model) -> Any:
    """The config of a PEFT prefix or prompt adapter, or None."""
    adapter = getattr(model, "active_peft_config", None)
    return adapter if adapter and adapter.is_prompt_learning else None


def virtual_tokens(model: Model) -> int:
    """How many slots such an adapter puts before each row, unless it is disabled."""
    adapter = prompt_adapter(model)
    is_enabled = adapter and getattr(model, "has_active_enabled_adapter", True)
    return int(adapter.num_virtual_tokens) if is_enabled else 0


def queries_of(model: Model, tokens: int) -> int:
    """In a pass over a whole row. Prefix tuning's virtual tokens are keys and values alone."""
    virtual = virtual_tokens(model)
    is_cached = virtual and model.active_peft_config.peft_type in ("PREFIX_TUNING", "CARTRIDGE")
    return tokens if is_cached else tokens + virtual


def require_decoder(model: Model) -> None:
    base = base_of(model)
    name = type(base).__name__
    if base.config.is_encoder_decoder:
        raise ValueError(f"{name} is an encoder-decoder model; LaPA² needs a decoder-only one")
    if not base.can_generate():
        raise ValueError(f"{name} cannot generate; load it with AutoModelForCausalLM")


def require_steerable(model: Model) -> None:
    require_decoder(model)
    if not uses_attention_interface(model):
        raise ValueError(
            f"{type(base_of(model)).__name__} cannot be steered: "
            "its layers do not use the attention interface of transformers"
        )
    if any("compressed" in kind for kind in attention_layers(model).values()):
        raise ValueError(
            f"{type(base_of(model)).__name__} cannot be steered: "
            "its compressed attention merges tokens, so a span has no keys of its own"
        )


def uses_attention_interface(model: Model) -> bool:
    return imports(model, "ALL_ATTENTION_FUNCTIONS")


def imports(model: Model, name: str) -> bool:
    """Whether the source of any of its modules has this name, which shows what the model uses."""
    kinds = {type(module) for module in base_of(model).modules()}
    return any(hasattr(sys.modules.get(kind.__module__), name) for kind in kinds)


def attention_layers(model: Model) -> dict[int, str]:
    """The kind of each layer that has attention, by its number. A config may name no kinds."""
    config = text_config(model)
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    kinds = kinds or [""] * getattr(config, "num_hidden_layers", 1)
    return {layer: kind for layer, kind in enumerate(kinds) if kind not in _WITHOUT_ATTENTION}


def chosen_layers(model: Model, layers: Iterable[int] | None) -> Layers:
    count, attending = getattr(text_config(model), "num_hidden_layers", 1), attention_layers(model)
    if layers is None:
        return Layers(count, None, (*attending,), stand_in_among([*attending], count))
    try:
        chosen = [operator.index(layer) for layer in layers]
    except TypeError:
        raise ValueError(f"layers must be a list of layer numbers, not {layers!r}") from None
    if not chosen or not all(-count <= layer < count for layer in chosen):
        raise ValueError(f"layers must name some of the model's {count} layers, not {chosen}")
    return Layers(count, tuple(sorted({layer % count for layer in chosen})), (*attending,))


def require_known(model: Model, ids: Iterable[int]) -> None:
    table = base_of(model).get_input_embeddings()
    if (token := max(ids, default=0)) >= getattr(table, "num_embeddings", math.inf):
        raise ValueError(
            f"the tokenizer gives the token {token}, but the model's vocabulary ends at "
            f"{table.num_embeddings - 1}; use the model's own tokenizer, or resize its embeddings"
        )


def context_length(model: Model) -> int | None:
    return getattr(text_config(model), "max_position_embeddings", None)


def generation_setting(model: Model, options: dict[str, Any], name: str) -> Any:
    """The value that `model.generate(**options)` will use, or None for transformers' default."""
    if name in options:
        return options[name]
    value = getattr(options.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if value is None else value


def token_list(ids: Any) -> list[int]:
    """A setting such as `eos_token_id`, which may be none, one or several."""
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
