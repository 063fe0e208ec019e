"""Loading a model by name, with errors that fit on one line."""

import os
import re
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    TokenizersBackend,
)

from lapa2_ext.hf.cpu_linear import is_slowed_by_bfloat16
from lapa2_ext.hf.quantize import quantize

_NUMERIC = re.compile(
    r"\w+_token_id|(max|min)_\w+|num_(beams|return_sequences)|top_[kp]|temperature|\w+_(penalty|size)"
)


def choose_device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(str(name))
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device {name!r} is not available: {_cause(error)}") from error
    return device


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def load(
    name: str, device: torch.device, dtype: str = "auto", kind: Any = AutoModelForCausalLM
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model and its tokenizer.

    On a CPU, "auto" is float32, and "int8" computes in it. "quickest" is bfloat16 if that is the
    checkpoint's own dtype, and is quicker here. On a GPU, both "auto" and it are the checkpoint's.
    """
    _require_name(name, "a model")
    if dtype == "int8" and device.type != "cpu":
        raise ValueError(f"int8 runs only on a CPU, not on {device}; add --device cpu")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        raise ValueError(
            f"model {name!r} was not found: it is neither a model's folder nor a model "
            f"that you can reach on Hugging Face ({_cause(error)})"
        ) from error
    except Exception as error:  # huggingface_hub's checks have classes of their own
        raise ValueError(f"the config of {name!r} is not valid: {_cause(error)}") from error
    if config.is_encoder_decoder and kind is AutoModelForCausalLM:
        raise ValueError(f"model {name!r} is an encoder-decoder; LaPA² needs a decoder-only one")
    if not config.is_encoder_decoder and kind is AutoModelForSeq2SeqLM:
        raise ValueError(f"model {name!r} is not an encoder-decoder, such as T5 or BART")
    tokenizer = load_tokenizer(name)
    try:
        model, report = kind.from_pretrained(
            name, dtype=_loaded_dtype(dtype, config, device), output_loading_info=True
        )
    except Exception as error:  # each file format has exceptions of its own
        raise ValueError(f"model {name!r} cannot be loaded: {_cause(error)}") from error
    _require_numbers(name, getattr(model, "generation_config", None))
    if report["missing_keys"] and kind is AutoModelForSequenceClassification:
        raise ValueError(f"model {name!r} is not a classifier: its head would be random")
    if dtype == "quickest" and device.type == "cpu" and is_slowed_by_bfloat16(model):
        del model  # its buffers may have been rounded, so it is not converted
        return load(name, device, "float32", kind)
    model = quantize(model).float() if dtype == "int8" else model.to(device)
    return model.eval(), tokenizer


def _loaded_dtype(dtype: str, config: PreTrainedConfig, device: torch.device) -> str:
    if dtype not in ("auto", "quickest", "int8"):
        return dtype
    if dtype == "int8" or device.type != "cpu":
        return "auto"
    return "bfloat16" if dtype == "quickest" and config.dtype == torch.bfloat16 else "float32"


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    _require_name(name, "a tokenizer")
    try:
        tokenizer = tokenizer_named(name, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"tokenizer {name!r} cannot be loaded: {_cause(error)}") from error
    require_usable(tokenizer)
    return tokenizer


def tokenizer_named(name: str, **options: Any) -> PreTrainedTokenizerBase:
    """`AutoTokenizer` prefers the tokenizer of mistral-common wherever that is installed."""
    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    is_mistrals = type(tokenizer).__name__ == "MistralCommonBackend"
    return TokenizersBackend.from_pretrained(name, **options) if is_mistrals else tokenizer


def require_usable(tokenizer: PreTrainedTokenizerBase) -> None:
    if isinstance(tokenizer, ProcessorMixin):
        raise ValueError(
            f"{type(tokenizer).__name__} is a processor, and only text can be steered; "
            "pass its .tokenizer, with the processor's chat_template"
        )
    if type(tokenizer).__name__ == "MistralCommonBackend":
        raise ValueError(
            "MistralCommonBackend has no chat template and lists no tokens; "
            "load the tokenizer with transformers.TokenizersBackend.from_pretrained"
        )
    # For a folder without a tokenizer's files, transformers makes up one of special tokens.
    added, size = tokenizer.added_tokens_decoder, tokenizer.vocab_size
    ordinary = size + sum((token >= size) - text.special for token, text in added.items())
    if ordinary < 2:
        raise ValueError(
            f"the tokenizer of {tokenizer.name_or_path or 'the model'!r} knows no words; "
            "save the model's own tokenizer beside it"
        )


def _require_name(name: object, what: str) -> None:
    if not isinstance(name, str | os.PathLike):
        raise ValueError(
            f"{what} must be given by its name or folder, not as {type(name).__name__}"
        )


def _require_numbers(name: str, settings: GenerationConfig | None) -> None:
    """transformers does not check these until it computes with them."""
    for key, value in settings.to_diff_dict().items() if settings else ():
        parts = value if isinstance(value, list) else [value]
        if _NUMERIC.fullmatch(key) and not all(isinstance(x, int | float | None) for x in parts):
            raise ValueError(
                f"the generation config of {name!r} has {key} = {value!r}, which is not a number"
            )


def _cause(error: BaseException) -> str:
    """The first line, and the second if the first only introduces it."""
    lines = [line.strip() for line in str(error).strip().split("\n")]
    return " ".join(lines[: 1 + lines[0].endswith(":")])
