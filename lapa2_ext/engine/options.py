"""The keywords that a call passes on to the chat template and, with defaults, to `generate()`."""

from typing import Any

from torch import Tensor
from transformers import (
    Cache,
    LogitsProcessorList,
    PrefixConstrainedLogitsProcessor,
    PreTrainedTokenizerBase,
    StoppingCriteriaList,
)

from lapa2_ext.engine import generation_config
from lapa2_ext.engine.sequence import Constraint, Sequence
from lapa2_ext.hf import models
from lapa2_ext.hf.models import Model
from lapa2_ext.prompts import guards, probes

DEFAULT_NEW_TOKENS = 256
DEFAULT_TOP_K = 200
MOST_SAMPLES = 100_000
_COUNTS = {"num_return_sequences": "samples", "num_beams": "beams"}
_FOR_EVERY_TEMPLATE = {"tools", "documents", "chat_template"}
_FOR_EVERY_TEMPLATE |= {"add_generation_prompt", "continue_final_message"}
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_scores", "output_logits")


def split(
    tokenizer: PreTrainedTokenizerBase, given: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of `generate()`, and those of the chat template."""
    options = dict(given)
    template = dict(options.pop("chat_template_kwargs", None) or {})
    if unknown := options.keys() - generation_config.OPTIONS:
        names = unknown & {*_FOR_EVERY_TEMPLATE, *probes.option_names(tokenizer)}
        template |= {name: x for name in names if (x := options.pop(name)) is not None}
    if asked := [name for name in _OUTPUTS if options.get(name)]:
        raise ValueError(
            f"{asked[0]} cannot be returned, as a Result holds only a text; call model.generate "
            "within lapa2_ext.steer"
        )
    return options, template


def spanning_rows(options: dict[str, Any]) -> str | None:
    """An option that may hold a state or a value for each row, and so needs them in one batch."""
    return next((x for x, y in options.items() if y is not None and _spans_rows(x, y)), None)


def _spans_rows(name: str, value: Any) -> bool:
    if name in ("logits_processor", "stopping_criteria"):
        return len(value) > 0
    is_by_row = isinstance(value, Tensor) and value.dim() > 1 and len(value) > 1
    return name == "streamer" or is_by_row or isinstance(value, Cache)


def for_batch(
    tokenizer: PreTrainedTokenizerBase, sequences: list[Sequence], copies: int
) -> dict[str, Any]:
    """With the guards, for a batch that has so many rows for each of these sequences."""
    options, groups = sequences[0].options, [sequence.group for sequence in sequences]
    if (allowed := options.get("prefix_allowed_tokens_fn")) is not None:
        numbers = [sequence.seed.prompt for sequence in sequences]
        own = PrefixConstrainedLogitsProcessor(lambda row, ids: allowed(numbers[row], ids), copies)
        processors = LogitsProcessorList([own, *(options.get("logits_processor") or ())])
        options = options | {"prefix_allowed_tokens_fn": None, "logits_processor": processors}
    requests, never = [x.requests for x in groups], [x.steering.never for x in groups]
    width = max(len(group.ids) for group in groups)
    return options | guards.guarded(options, tokenizer, requests, never, width)


def with_constraint(options: dict[str, Any], constraint: Constraint, width: int) -> dict[str, Any]:
    """For transformers' own loop, and one row whose prompt has this width."""

    def restrict(ids: Tensor, scores: Tensor) -> Tensor:
        constraint.restrict(ids[0, width:].tolist(), (scores := scores.clone())[0])
        return scores

    def is_over(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return ids.new_tensor([constraint.is_over(ids[0, width:].tolist())]).bool()

    processors = LogitsProcessorList([*(options.get("logits_processor") or ()), restrict])
    criteria = StoppingCriteriaList([*(options.get("stopping_criteria") or ()), is_over])
    return options | {"logits_processor": processors, "stopping_criteria": criteria}


def max_new_tokens(options: dict[str, Any], prompt_tokens: int) -> int:
    return int(options.get("max_new_tokens") or options["max_length"] - prompt_tokens)


def with_defaults(model: Model, given: dict[str, Any]) -> dict[str, Any]:
    """The keywords for `model.generate`. A `generation_config` among `given` is folded in."""
    options = dict(given)
    if (config := options.pop("generation_config", None)) is not None:
        for name, value in vars(config).items():
            if value is not None and not name.startswith(("_", "transformers_version")):
                options.setdefault(name, value)

    if options.get("max_new_tokens") is None and options.get("max_length") is None:
        options["max_new_tokens"] = DEFAULT_NEW_TOKENS
    counts = {name: models.generation_setting(model, options, name) or 1 for name in _COUNTS}
    for name, count in counts.items():
        if count > MOST_SAMPLES:
            raise ValueError(
                f"{count:,} {_COUNTS[name]} ({name}) exceed the limit of {MOST_SAMPLES:,}"
            )
    samples, beams = counts.values()
    if not model.generation_config.do_sample and options.setdefault("do_sample", beams == 1):
        options.setdefault("top_k", DEFAULT_TOP_K)
    if samples > 1 == beams and not models.generation_setting(model, options, "do_sample"):
        raise ValueError("num_return_sequences above 1 needs do_sample=True, or beams")
    if end_tokens := models.token_list(models.generation_setting(model, options, "eos_token_id")):
        options["pad_token_id"] = end_tokens[0]  # so a row's text stops at its first end token

    most, least = options.get("max_new_tokens"), options.get("min_new_tokens")
    if most is not None and most < 1:
        raise ValueError(f"max_new_tokens must be at least 1, not {most}")
    if most is not None and least is not None and least > most:
        raise ValueError(f"min_new_tokens ({least}) is above max_new_tokens ({most})")
    return options
