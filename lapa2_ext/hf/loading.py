"""Loading a model by name, with errors that fit on one line."""

from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)


def choose_device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(str(name))
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device {name!r} is not available: {_first_line(error)}") from error
    return device


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def load(
    name: str, device: torch.device, dtype: str = "auto", kind: Any = AutoModelForCausalLM
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model and its tokenizer. "auto" is float32 on a CPU, else the checkpoint's."""
    if dtype == "auto" and device.type == "cpu":
        dtype = "float32"
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        raise ValueError(
            f"model {name!r} was not found: it is neither a model's folder nor a model "
            f"that you can reach on Hugging Face ({_first_line(error)})"
        ) from error
    except ValueError as error:
        raise ValueError(f"model {name!r} cannot be loaded: {_first_line(error)}") from error
    if config.is_encoder_decoder and kind is AutoModelForCausalLM:
        raise ValueError(f"model {name!r} is an encoder-decoder; LaPA² needs a decoder-only one")
    if not config.is_encoder_decoder and kind is AutoModelForSeq2SeqLM:
        raise ValueError(f"model {name!r} is not an encoder-decoder, such as T5 or BART")
    tokenizer = load_tokenizer(name)
    try:
        model, report = kind.from_pretrained(name, dtype=dtype, output_loading_info=True)
    except Exception as error:  # each file format has exceptions of its own
        raise ValueError(f"model {name!r} cannot be loaded: {_first_line(error)}") from error
    if report["missing_keys"] and kind is AutoModelForSequenceClassification:
        raise ValueError(f"model {name!r} is not a classifier: its head would be random")
    return model.to(device).eval(), tokenizer


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"tokenizer {name!r} cannot be loaded: {_first_line(error)}") from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
