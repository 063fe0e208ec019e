"""Length-aware prefix attention (LaPA²) for Hugging Face models.

Each name loads at its first use, so importing the package loads neither torch nor transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lapa2_ext.cocon.generate import generate_cocon, load_cocon
    from lapa2_ext.control.methods import (
        Air,
        Contrastive,
        Method,
        Palette,
        PreAdd,
        PrefixTuning,
        Prompt,
    )
    from lapa2_ext.control.schedules import (
        Constant,
        HeadFloor,
        LengthAware,
        RuleGain,
        Schedule,
        ShareFloor,
    )
    from lapa2_ext.control.spans import Span
    from lapa2_ext.decoding.engine import Result
    from lapa2_ext.decoding.generate import generate
    from lapa2_ext.decoding.score import score
    from lapa2_ext.evaluation.evaluate import evaluate
    from lapa2_ext.hf.prefix_files import load_prefixes
    from lapa2_ext.hf.steer import steer, steered
    from lapa2_ext.ops.attention import biased_attention
    from lapa2_ext.summarization.summarize import summarize
    from lapa2_ext.transformer_xl.generate import generate_xl, load_xl

__all__ = [
    "Air",
    "Constant",
    "Contrastive",
    "HeadFloor",
    "LengthAware",
    "Method",
    "Palette",
    "PreAdd",
    "PrefixTuning",
    "Prompt",
    "Result",
    "RuleGain",
    "Schedule",
    "ShareFloor",
    "Span",
    "biased_attention",
    "evaluate",
    "generate",
    "generate_cocon",
    "generate_xl",
    "load_cocon",
    "load_prefixes",
    "load_xl",
    "score",
    "steer",
    "steered",
    "summarize",
]
__version__ = "0.1.0"

_MODULES = {
    **dict.fromkeys(
        ("Air", "Contrastive", "Method", "Palette", "PreAdd", "PrefixTuning", "Prompt"),
        "control.methods",
    ),
    **dict.fromkeys(
        ("Constant", "HeadFloor", "LengthAware", "RuleGain", "Schedule", "ShareFloor"),
        "control.schedules",
    ),
    **dict.fromkeys(("generate_cocon", "load_cocon"), "cocon.generate"),
    **dict.fromkeys(("generate_xl", "load_xl"), "transformer_xl.generate"),
    "Result": "decoding.engine",
    "Span": "control.spans",
    "biased_attention": "ops.attention",
    "evaluate": "evaluation.evaluate",
    "generate": "decoding.generate",
    "load_prefixes": "hf.prefix_files",
    "score": "decoding.score",
    "steer": "hf.steer",
    "steered": "hf.steer",
    "summarize": "summarization.summarize",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
