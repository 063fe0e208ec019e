"""What the options of transformers' `generate()` mean, for a loop that is not its own."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    LogitNormalization,
    LogitsProcessorList,
    MaxLengthCriteria,
    MaxTimeCriteria,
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
_OURS = (EosTokenCriteria, MaxLengthCriteria)  # which the host checks without a launch
_LIMITS = (MaxTimeCriteria, MaxLengthCriteria)


def unsupported_reason(model: Model, options: dict[str, Any]) -> str | None:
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
    processors: LogitsProcessorList
    warpers: LogitsProcessorList  # they come last, and read nothing but a row's scores
    criteria: StoppingCriteriaList  # beside the end tokens
    limits: StoppingCriteriaList  # beside `max_new_tokens`
    end_tokens: list[int]
    max_new_tokens: int
    do_sample: bool
    pad: int

    @classmethod
    def of(
        cls,
        model: Model,
        tokenizer: PreTrainedTokenizerBase,
        ids: Tensor,
        attention_mask: Tensor,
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
            theirs = [
                x
                for name in ("logits_processor", "stopping_criteria")
                for x in options.get(name) or ()
            ]
            last = itertools.takewhile(
                lambda x: _is_warper(x) and x not in theirs, logits_processor[::-1]
            )
            cut = len(logits_processor) - len([*last])
            criteria = [x for x in stopping_criteria if x in theirs or type(x) not in _OURS]
            if texts := [stop_strings] if isinstance(stop_strings, str) else stop_strings:
                criteria.append(_stopping_at(tokenizer, len(tokenizer), *texts))
            return cls(
                LogitsProcessorList(logits_processor[:cut]),
                LogitsProcessorList(logits_processor[cut:]),
                StoppingCriteriaList(x for x in criteria if not isinstance(x, _LIMITS)),
                StoppingCriteriaList(x for x in criteria if isinstance(x, _LIMITS)),
                models.token_list(generation_config._eos_token_tensor),
                generation_config.max_length - prompts.shape[1],
                bool(generation_config.do_sample),
                int(generation_config._pad_token_tensor or 0),
            )

        ours = dict.fromkeys(("stop_strings", "streamer", "cache_implementation", "compile_config"))
        resolved: ResolvedConfig = model.generate(
            input_ids=ids,
            attention_mask=attention_mask.to(torch.long),
            custom_generate=take,
            **options | ours,
        )
        return resolved


def _is_warper(processor: object) -> bool:
    return type(processor).__name__.endswith("Warper") or type(processor) is LogitNormalization


@functools.lru_cache(maxsize=4)
def _stopping_at(tokenizer: PreTrainedTokenizerBase, size: int, *texts: str) -> StopStringCriteria:
    """It reads the whole vocabulary, which may grow from this `size`."""
    return StopStringCriteria(tokenizer, [*texts])
