"""`lapa2 xl score` and `lapa2 xl generate`."""

import codecs
import itertools
import json
import secrets
import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lapa2_ext.cli import flags, inputs
from lapa2_ext.control import values
from lapa2_ext.records.results import FORMAT_VERSION

_Folder = Annotated[Path, Argument(metavar="DIR", help="A model from `lapa2 train xl`.")]
_MemLen = Annotated[int, Option(min=0, help="Bytes of memory.")]
_MEM_LEN, _TEMPERATURE = 256, 0.8


def score(
    folder: _Folder,
    file: Annotated[Path, Argument(help="A plain text, or records with a `text`.")],
    mem_len: _MemLen = _MEM_LEN,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    text_column: flags.TextColumn = "text",
    input_format: flags.Format = None,
    encoding: flags.Encoding = None,
    device: flags.Device = "auto",
) -> None:
    """Measure how well the model predicts a text, in bits per byte."""
    text = inputs.whole_text(file, text_column, input_format, encoding).encode()

    from lapa2_ext.related.transformer_xl.generate import load_xl
    from lapa2_ext.related.transformer_xl.scoring import bits_per_byte

    bits = bits_per_byte(load_xl(folder, device), text, mem_len)
    if as_json:
        figures = {"bits_per_byte": bits, "bytes": len(text), "mem_len": mem_len}
        print(json.dumps(figures | {"format_version": FORMAT_VERSION}))
    else:
        print(f"{bits:.3f} bits per byte, over {len(text):,} bytes with a memory of {mem_len}")


def generate(
    folder: _Folder,
    prompt: Annotated[str, Option(help="A text to continue.")] = "",
    prefix: Annotated[str, Option(help="Goes before the prompt, and stays in the memory.")] = "",
    alpha: Annotated[
        float | None,
        Option(
            help="The strength of the prefix's bias, usually 0.25 to 1. 0 is off.  [default: 0.5]"
        ),
    ] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="Bytes to write.")] = 512,
    mem_len: _MemLen = _MEM_LEN,
    temperature: Annotated[
        float | None, Option(help=f"Above 0.  [default: {_TEMPERATURE}]")
    ] = None,
    greedy: Annotated[bool, Option("--greedy", help="Always take the likeliest byte.")] = False,
    seed: Annotated[int | None, Option(min=0, help="Default: a random one.")] = None,
    device: flags.Device = "auto",
) -> None:
    """Write any length of text in constant memory."""
    flags.sampling_options(greedy, 1, temperature=temperature)
    if values.optional_number("alpha", alpha) and not prefix:
        warnings.warn("there is nothing to boost without --prefix", stacklevel=1)

    from lapa2_ext.related.transformer_xl.generate import load_xl
    from lapa2_ext.related.transformer_xl.writing import Reader, write

    alpha = values.DEFAULT_ALPHA if alpha is None else alpha
    reader = Reader.of(load_xl(folder, device), prefix, prompt, mem_len, alpha)
    seed = secrets.randbits(32) if seed is None else seed
    written = write(reader, None if greedy else temperature or _TEMPERATURE, seed)
    pieces = (bytes([byte]) for byte in itertools.islice(written, max_new_tokens))
    for text in itertools.chain([prompt], codecs.iterdecode(pieces, "utf-8", "replace"), "\n"):
        print(text, end="", flush=True)
