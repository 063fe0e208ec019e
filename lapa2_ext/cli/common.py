"""What several commands need. It imports torch only when a model loads."""

import importlib.util
import sys
from enum import StrEnum
from typing import Annotated, Any

from typer import Option

DEFAULT_MODEL = "openai-community/gpt2"


class DType(StrEnum):
    auto = "auto"
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


DTypeOption = Annotated[DType, Option(help="auto is float32 on a CPU, else the checkpoint's.")]


def load_model(name: str, device: str, dtype: DType) -> tuple[Any, Any]:
    from transformers.utils import logging

    from lapa2_ext.hf.loading import choose_device, load

    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    return load(name, choose_device(device), dtype.value)


def require_extra(extra: str, module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise RuntimeError(
            f'this needs {module}: run pip install ".[{extra}]" in the folder of lapa2_ext'
        )
