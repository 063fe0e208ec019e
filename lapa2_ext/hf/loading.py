"""Loading a model by name, with errors that fit on one line."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def choose_device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(str(name))
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device {name!r} is not available: {_first_line(error)}") from error
    return device


def load(name: str, device: torch.device, dtype: str = "auto") -> tuple[Any, Any]:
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
    if config.is_encoder_decoder:
        raise ValueError(f"model {name!r} is an encoder-decoder; LaPA² needs a decoder-only one")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    except Exception as error:  # each file format has exceptions of its own
        raise ValueError(f"model {name!r} cannot be loaded: {_first_line(error)}") from error
    return model.to(device).eval(), tokenizer


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
