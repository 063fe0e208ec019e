"""The flags that several commands share, and the checks of their values."""

import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lapa2_ext.records.reader import Format as FileFormat

DEFAULT_MODEL = "openai-community/gpt2"
DEFAULT_CHAT_MODEL = "ibm-granite/granite-4.0-350m"


class DType(StrEnum):
    auto = "auto"
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"
    int8 = "int8"


Precision = Annotated[
    DType,
    Option(help="The precision; int8 is for a CPU. auto is float32 there, else the checkpoint's."),
]
InteractivePrecision = Annotated[
    DType,
    Option(
        help="The precision; int8 is the quickest on a CPU. There, auto is bfloat16 if that is "
        "the checkpoint's and is quicker on this processor, and else float32."
    ),
]
Device = Annotated[str, Option(help="Where the model runs: cpu, cuda, cuda:1 and so on.")]
Model = Annotated[
    str | None,
    Option(
        help=f"A Hugging Face name or a folder.  [default: {DEFAULT_MODEL}; "
        f"for chats, {DEFAULT_CHAT_MODEL}]"
    ),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output.")]
Output = Annotated[
    Path | None, Option(help="Write the results here: as .csv or .tsv, or else as JSON Lines.")
]
Resume = Annotated[bool, Option("--resume", help="Go on where --output ends.")]
Prompt = Annotated[list[str] | None, Option(metavar="TEXT", help="A text to continue. Repeatable.")]
Input = Annotated[
    Path | None,
    Option("--input", help="Prompts or chats in JSON Lines, JSON, CSV, TSV or text; - is stdin."),
]
Format = Annotated[
    FileFormat | None,
    Option(
        "--format", help="The input's format; csv covers TSV.  [default: by its name and content]"
    ),
]
Encoding = Annotated[
    str | None,
    Option(help="The input's encoding, such as cp1252.  [default: UTF-8, -16 or -32]"),
]
PromptColumn = Annotated[str, Option(help="The input's column with the prompts.")]
TextColumn = Annotated[str, Option(help="The input's column with the texts.")]
ArticleColumn = Annotated[str, Option(help="The input's column with the documents.")]

Prefix = Annotated[str | None, Option(help="Goes before the prompt, and is boosted.")]
System = Annotated[str | None, Option(help="A system message, which is boosted.")]
Span = Annotated[
    list[str] | None,
    Option(
        metavar="TEXT",
        help="A text in the prompt to boost, instead of the system message. Repeatable.",
    ),
]
Boost = Annotated[
    float,
    Option(help="The strength, usually 0.5 to 1.5. 0 is off, and a negative one suppresses."),
]
Guidance = Annotated[
    float, Option(help="Also favour the tokens that the boosted text makes likelier. Try 1.")
]
Never = Annotated[
    list[str] | None,
    Option(metavar="TEXT", help="A text that may not appear in a reply, in any case. Repeatable."),
]
Examples = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="Turns that keep the rule, to go after the system message: messages with a role and "
        "a content, in JSON, JSON Lines or CSV.",
    ),
]
Require = Annotated[
    list[str] | None,
    Option(
        metavar="CHECK",
        help="What a reply must do, such as 'ends:Anything else?', 'words<40' or 'language:fr'. "
        "One that fails is mended, or tried again. Repeatable.",
    ),
]
Tries = Annotated[int, Option(min=1, max=100, help="The most tries for a reply under --require.")]
Fallback = Annotated[
    str | None, Option(metavar="TEXT", help="The reply if no try passes.  [default: the best try]")
]
Heads = Annotated[Path | None, Option(help="A file from `lapa2 calibrate`.")]
Prefill = Annotated[
    bool,
    Option("--prefill", help="Bias the prompt's own pass too, as the default does for a rule."),
]
Floor = Annotated[
    float | None,
    Option(help="Hold this share of the attention in every layer, usually 0.1 to 0.3."),
]
Alpha = Annotated[
    float | None, Option(help="Use the paper's rule at this strength, usually 0.25 to 1. 0 is off.")
]
Bias = Annotated[float | None, Option(help="Use this constant bias, usually 0.5 to 2.")]

Greedy = Annotated[bool, Option("--greedy", help="Always take the likeliest token.")]
Temperature = Annotated[float | None, Option(help="The sampling temperature, above 0.")]
TopK = Annotated[
    int | None,
    Option(
        min=0,
        help="Sample among this many tokens. 0 is off.  [default: the model's, or 200]",
    ),
]
TopP = Annotated[
    float | None, Option(help="Sample among tokens with this much probability in all.")
]
MaxNewTokens = Annotated[int, Option(min=1, help="Stop after this many tokens.")]

Judge = Annotated[
    str | None, Option(help="A Hugging Face classifier or zero-shot model, or a folder.")
]
Target = Annotated[str | None, Option(help="The judge's label that the texts should have.")]
Labels = Annotated[
    str | None, Option(help="What a zero-shot judge chooses among, with commas between.")
]
Check = Annotated[
    list[str] | None,
    Option(
        metavar="TEXT",
        help="What a reply must do, such as 'ends:Anything else?', 'never:Acme', 'sentences<=3', "
        "'json' or 'regex:PATTERN'. Repeatable.",
    ),
]

MOST_BATCH = 100_000

Text = Annotated[Path, Option(help="A plain text, or records with a `text`.")]
Mixed = Annotated[
    bool | None, Option(help="Compute in bfloat16.  [default: where the device has it]")
]
Rate = Annotated[float, Option(help="The learning rate at its peak.")]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, help="Makes the run repeatable.")]
Restart = Annotated[bool, Option("--resume/--restart", help="What to do with an interrupted run.")]


def sampling_options(greedy: bool, samples: int, **given: float | None) -> dict[str, Any]:
    options = {name: value for name, value in given.items() if value is not None}
    if greedy and (options or samples > 1):
        flag = next(iter(options), "samples").replace("_", "-")
        raise ValueError(f"--{flag} needs sampling, so it cannot go with --greedy")
    if not 0 < options.get("temperature", 1) < math.inf:
        raise ValueError(
            "--temperature must be above 0 and finite; for no randomness, use --greedy"
        )
    if not 0 < options.get("top_p", 1) <= 1:
        raise ValueError("--top-p must be above 0 and at most 1")
    return {**options, "do_sample": not greedy, "num_return_sequences": samples}


def require_rate(learning_rate: float) -> None:
    if not 0 < learning_rate < math.inf:
        raise ValueError("--learning-rate must be above 0 and finite")


def default_model(is_chat: bool) -> str:
    return DEFAULT_CHAT_MODEL if is_chat else DEFAULT_MODEL


def listed(text: str | None) -> list[str] | None:
    return None if text is None else [text]


def split_labels(labels: str | None) -> list[str] | None:
    return None if labels is None else [label.strip() for label in labels.split(",")]
