"""Switches a model to our attention, and to its decoding mode, for as long as they are in use."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import sdpa_mask

from lapa2_ext.hf import attention, masks
from lapa2_ext.hf.models import Model, base_of, text_config
from lapa2_ext.overrides import shared


def our_attention(model: Model) -> AbstractContextManager[None]:
    mask: Callable[..., Any]
    name, mask = attention.NAME, masks.mask
    config = text_config(model)
    # Given no mask, a model without SDPA may attend to later tokens, as does Doge in
    # transformers 5.17.
    if not base_of(model)._supports_sdpa or config.model_type == "doge":
        name, mask = f"{name}_masked", masks.explicit_mask
    return attention_of(config, name, attention.attention, mask)


def tuned_for_decoding(model: Model) -> AbstractContextManager[None]:
    """What the stock loop does after the prefill. On a GPU, a mixture of experts gets a product
    that is quicker for few tokens and does not wait for the device."""
    base = base_of(model)
    return shared(
        base, "decoding", getattr(base, "_optimize_model_for_decode", contextlib.nullcontext)
    )


def attention_of(
    config: PreTrainedConfig,
    name: str,
    function: Callable[..., Any],
    mask: Callable[..., Any] = sdpa_mask,
) -> AbstractContextManager[None]:
    """Route attention to `function`. The setting is the config's, which models may share."""

    def select(implementation: str | None) -> None:
        """The dict spares the sub-configs. Some configs that have none take only a name."""
        config._attn_implementation = {"": implementation} if config.sub_configs else implementation

    @contextlib.contextmanager
    def switch() -> Iterator[None]:
        AttentionInterface.register(name, function)
        AttentionMaskInterface.register(name, mask)  # without one, padding would be dropped
        previous = config._attn_implementation
        select(name)
        try:
            yield
        finally:
            select(previous)

    return shared(config, name, switch)
