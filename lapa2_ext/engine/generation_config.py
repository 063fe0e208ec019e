"""What the options of transformers' `generate()` mean, for a loop that is not its own."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedTokenizerBase,
    StoppingCriteriaList,
    StopStringCriteria,
)

from lapa2_ext.hf import models
from lapa2_ext.hf.models import Model

_ARGUMENTS = (
    "compile_config",
    "logits_processor",
    "negative_prompt_attention_mask",
    "negative_prompt_ids",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "tokenizer",
)
OPTIONS = {*_ARGUMENTS, *vars(GenerationConfig())}
_OTHER_SEARCHES = (
    "assistant_early_exit",
    "constraints",
    "dola_layers",
    "force_words_ids",
    "penalty_alpha",
    "prompt_lookup_num_tokens",
    "token_healing",
    "use_mtp",
)
_OTHER_CACHES = ("cache_implementation", "prefill_chunk_size")


def obstacle(model: Model, options: dict[str, Any]) -> str | None:
    """The option that only the stock loop can honour, or None."""
    names = [name for name, value in options.items() if name not in OPTIONS and value is not None]
    names += [name for name in _OTHER_SEARCHES if models.generation_setting(model, options, name)]
    names += [name for name in _OTHER_CACHES if options.get(name)]
    if (models.generation_setting(model, options, "num_beams") or 1) > 1:
        names.append("num_beams")
    if options.get("use_cache") is False:
        names.append("use_cache=False")
    return f"the option {names[0]} is set" if names else None


@dataclass(frozen=True)
class ResolvedConfig:
    prompts: Tensor  # [rows, width]: each prompt once for each of its samples
    logits_processor: LogitsProcessorList
    stopping_criteria: StoppingCriteriaList
    new_tokens: int  # at most
    do_sample: bool
    pad: Tensor | None

    @classmethod
    def of(
        cls,
        model: Model,
        tokenizer: PreTrainedTokenizerBase,
        ids: Tensor,
        real: Tensor,
        options: dict[str, Any],
    ) -> "ResolvedConfig":
        """`generate()` checks the options and builds all this, then hands it to a custom loop."""
        stop_strings = models.generation_setting(model, options, "stop_strings")
        tokenizer = options.get("tokenizer", tokenizer)  # a custom loop's criteria never get it

        def take(
            _: Any,
            prompts: Tensor,
            logits_processor: LogitsProcessorList,
            stopping_criteria: StoppingCriteriaList,
            generation_config: GenerationConfig,
            **model_kwargs: Any,
        ) -> ResolvedConfig:
            if stop_strings:
                stopping_criteria.append(StopStringCriteria(tokenizer, stop_strings))
            return cls(
                prompts,
                logits_processor,
                stopping_criteria,
                new_tokens=generation_config.max_length - prompts.shape[1],
                do_sample=bool(generation_config.do_sample),
                pad=generation_config._pad_token_tensor,
            )

        ours = dict.fromkeys(("stop_strings", "streamer", "cache_implementation", "compile_config"))
        resolved: ResolvedConfig = model.generate(
            input_ids=ids,
            attention_mask=real.to(torch.long),
            custom_generate=take,
            **options | ours,
        )
        return resolved
