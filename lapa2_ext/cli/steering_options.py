"""The options that `generate`, `compare` and `chat` share."""

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Option

SpanOption = Annotated[
    list[str] | None,
    Option(
        metavar="TEXT",
        help="A text in the prompt to boost, instead of the system message. Repeatable.",
    ),
]
BoostOption = Annotated[
    float,
    Option(help="The strength, usually 0.5 to 1.5. 0 is off, and a negative one suppresses."),
]
GuidanceOption = Annotated[
    float, Option(help="Also favour the tokens that the boosted text makes likelier. Try 1.")
]
NeverOption = Annotated[
    list[str] | None,
    Option(metavar="TEXT", help="A text that may not appear in a reply, in any case. Repeatable."),
]
HeadsOption = Annotated[Path | None, Option(help="A file from `lapa2 calibrate`.")]
PrefillOption = Annotated[
    bool,
    Option("--prefill", help="Bias the prompt's own pass too, as the default does for a rule."),
]
FloorOption = Annotated[
    float | None,
    Option(help="Hold this share of the attention in every layer, usually 0.1 to 0.3."),
]
AlphaOption = Annotated[
    float | None, Option(help="Use the paper's rule at this strength, usually 0.25 to 1. 0 is off.")
]
BiasOption = Annotated[float | None, Option(help="Use this constant bias, usually 0.5 to 2.")]

GreedyOption = Annotated[bool, Option("--greedy", help="Always take the likeliest token.")]
TemperatureOption = Annotated[float | None, Option(help="The sampling temperature, above 0.")]
TopKOption = Annotated[
    int | None,
    Option(
        min=0,
        help="Sample among this many tokens. 0 is off.  [default: the model's, or 200]",
    ),
]
TopPOption = Annotated[
    float | None, Option(help="Sample among tokens with this much probability in all.")
]
MaxNewTokensOption = Annotated[int, Option(min=1, help="Stop after this many tokens.")]

PLAIN_TEXT = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}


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
