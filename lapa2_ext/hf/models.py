"""What steering must know about a model: its wrappers, its limits and its layers."""

import inspect
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from lapa2_ext.attention.layers import Layers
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


def device_of(model: Model) -> torch.device:
    """Where it takes its inputs. Weights that accelerate has offloaded lie on "meta"."""
    if (device := model.device).type != "meta":
        return torch.device(device)
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    return torch.device(next((x for x in devices if x is not None), "cpu"))


def text_config(model: Model) -> PreTrainedConfig:
    return base_of(model).config.get_text_config(decoder=True)


def takes_positions(model: PreTrainedModel) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters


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


def rope_settings(model: Model) -> list[dict[str, Any]]:
    """A model may have one set for each kind of layer."""
    rope = getattr(text_config(model), "rope_parameters", None) or {}
    return [x for x in rope.values() if isinstance(x, dict)] or [rope]


def context_length(model: Model) -> int | None:
    """A config that scales its rotary positions often keeps the window that it was trained on."""
    window = getattr(text_config(model), "max_position_embeddings", None)
    rope, *others = rope_settings(model)
    if window is None or others or rope.get("rope_type") not in ("yarn", "linear", "dynamic"):
        return window
    trained = rope.get("original_max_position_embeddings") or window
    return int(max(window, trained * (rope.get("factor") or 1)))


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
