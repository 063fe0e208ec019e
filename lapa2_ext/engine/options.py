"""The keywords that a call passes on to the chat template and, with defaults, to `generate()`."""

import warnings
from typing import Any

from transformers import PreTrainedTokenizerBase

from lapa2_ext.engine import generation_config
from lapa2_ext.hf import models
from lapa2_ext.hf.models import Model
from lapa2_ext.prompts import probes

DEFAULT_NEW_TOKENS = 256
DEFAULT_TOP_K = 200


_FOR_EVERY_TEMPLATE = {"tools", "documents", "chat_template"}
_FOR_EVERY_TEMPLATE |= {"add_generation_prompt", "continue_final_message"}


def split(
    tokenizer: PreTrainedTokenizerBase, given: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of `generate()`, and those of the chat template."""
    options = dict(given)
    template = dict(options.pop("chat_template_kwargs", None) or {})
    if unknown := options.keys() - generation_config.OPTIONS:
        names = unknown & {*_FOR_EVERY_TEMPLATE, *probes.option_names(tokenizer)}
        template |= {name: x for name in names if (x := options.pop(name)) is not None}
    source = str(template.get("chat_template") or tokenizer.chat_template or "") if template else ""
    for name in ("tools", "documents"):
        if template.get(name) and source and name not in source:
            warnings.warn(
                f"this chat template ignores {name}, so the model sees none", stacklevel=1
            )
    return options, template


def with_defaults(model: Model, given: dict[str, Any]) -> dict[str, Any]:
    """The keywords for `model.generate`. A `generation_config` among `given` is folded in."""
    options = dict(given)
    if (config := options.pop("generation_config", None)) is not None:
        for name, value in vars(config).items():
            if value is not None and not name.startswith(("_", "transformers_version")):
                options.setdefault(name, value)

    if options.get("max_new_tokens") is None and options.get("max_length") is None:
        options["max_new_tokens"] = DEFAULT_NEW_TOKENS
    if not model.generation_config.do_sample:
        beams = models.generation_setting(model, options, "num_beams") or 1
        if options.setdefault("do_sample", beams == 1):
            options.setdefault("top_k", DEFAULT_TOP_K)
    if end_tokens := models.token_list(models.generation_setting(model, options, "eos_token_id")):
        options["pad_token_id"] = end_tokens[0]  # so a row's text stops at its first end token

    most, least = options.get("max_new_tokens"), options.get("min_new_tokens")
    if most is not None and most < 1:
        raise ValueError(f"max_new_tokens must be at least 1, not {most}")
    if most is not None and least is not None and least > most:
        raise ValueError(f"min_new_tokens ({least}) is above max_new_tokens ({most})")
    return options
