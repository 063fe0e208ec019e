"""`lapa2 generate`."""

import contextlib
import math
import secrets
import sys
import warnings
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lapa2_ext.control import values
from lapa2_ext.records.reader import Record, read_records
from lapa2_ext.records.writer import open_results, require_writable, with_input_fields

DEFAULT_MODEL = "openai-community/gpt2"
DEFAULT_CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_ROW_SETTINGS = ("prompt", "prefix", "system", "alpha")
_RECORDED_OPTIONS = ("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p")


class DType(StrEnum):
    auto = "auto"
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


def generate(
    prompt: Annotated[list[str] | None, Option(help="A text to continue. Repeatable.")] = None,
    input_path: Annotated[
        Path | None, Option("--input", help="JSON Lines with a 'prompt' field.")
    ] = None,
    output: Annotated[Path | None, Option(help="Write the results here, as JSON Lines.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing output.")] = False,
    prefix: Annotated[str | None, Option(help="Goes before the prompt, and is boosted.")] = None,
    system: Annotated[
        str | None, Option(help="A system message to boost. The prompt is the user's turn.")
    ] = None,
    alpha: Annotated[float | None, Option(help="The strength; 0 is off.  [default: 0.5]")] = None,
    anchor: Annotated[bool, Option("--anchor", help="Boost the prompt as well.")] = False,
    model: Annotated[
        str | None,
        Option(
            help=f"A Hugging Face name or a folder.  [default: {DEFAULT_MODEL}; "
            f"with --system, {DEFAULT_CHAT_MODEL}]"
        ),
    ] = None,
    samples: Annotated[int, Option(min=1, help="Texts for each prompt.")] = 1,
    seed: Annotated[
        int | None, Option(min=0, max=2**63 - 1, help="Default: a random one, which is recorded.")
    ] = None,
    greedy: Annotated[bool, Option("--greedy", help="Always take the likeliest token.")] = False,
    temperature: Annotated[float | None, Option(help="Above 0.")] = None,
    top_k: Annotated[
        int | None, Option(min=0, help="0 is off.  [default: the model's if it samples, else 200]")
    ] = None,
    top_p: Annotated[float | None, Option(help="Above 0, at most 1.")] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="Stop after this many.")] = 256,
    min_new_tokens: Annotated[int | None, Option(min=0, help="Do not stop before.")] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Prompts at a time.  [default: as many as make 16 texts]")
    ] = None,
    device: Annotated[str, Option(help="cpu, cuda, cuda:1 and so on.")] = "auto",
    dtype: Annotated[
        DType, Option(help="auto is float32 on a CPU, else the checkpoint's.")
    ] = DType.auto,
) -> None:
    """Continue prompts while a prefix or system message keeps its hold.

    One text streams to the terminal. Several are written as JSON Lines.
    """
    values.alpha(alpha)
    options = _sampling_options(greedy, samples, temperature=temperature, top_k=top_k, top_p=top_p)
    options["max_new_tokens"] = max_new_tokens
    if min_new_tokens is not None:
        options["min_new_tokens"] = min_new_tokens
    records = _records(prompt, input_path)
    if output is not None:
        require_writable(output, overwrite)
    flags = {"prefix": prefix, "system": system, "alpha": alpha}

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress
    from transformers import TextStreamer
    from transformers.utils import logging

    from lapa2_ext.decoding.generate import Job
    from lapa2_ext.decoding.layout import Request
    from lapa2_ext.hf.loading import choose_device, load

    requests = []
    for record in records:
        with _blaming(record):
            requests.append(Request(**_row_settings(record, flags), anchor=anchor))
    if alpha and not any(request.prefix or request.system or anchor for request in requests):
        warnings.warn("--alpha has no effect without --prefix or --system", stacklevel=1)

    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    name = model or (DEFAULT_CHAT_MODEL if any(r.system for r in requests) else DEFAULT_MODEL)
    network, tokenizer = load(name, choose_device(device), dtype.value)
    streams = input_path is None and len(records) * samples == 1
    if streams:
        options["streamer"] = TextStreamer(
            tokenizer,
            skip_prompt=True,
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
    job = Job(network, tokenizer, options)
    rows = []
    for record, request in zip(records, requests, strict=True):
        with _blaming(record):
            rows.append(job.lay_out(request))

    seed = secrets.randbits(32) if seed is None else seed
    settings = {
        "model": name,
        "dtype": str(network.dtype).removeprefix("torch."),
        "seed": seed,
        "greedy": not job.setting("do_sample"),
        **{option: job.setting(option) for option in _RECORDED_OPTIONS},
    }
    if streams and requests[0].system is None:
        print(requests[0].prompt, end="", flush=True)
    console = Console(stderr=True)
    # A bar would garble results that go to the same terminal.
    quiet = streams or (output is None and sys.stdout.isatty())
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with (
        Progress(*columns, console=console, disable=quiet, redirect_stdout=False) as progress,
        open_results(output) as write,
    ):
        task = progress.add_task("Generating", total=len(rows) * samples)
        for record, (row, results) in zip(records, job.run(rows, batch_size, seed), strict=True):
            extra = {key: value for key, value in record.fields.items() if key not in _ROW_SETTINGS}
            for number, result in enumerate(results):
                line = {"prompt": result.prompt, "text": result.text, "sample": number}
                line |= vars(row.request) | ({} if row.boosts else {"alpha": 0.0}) | settings
                if output is not None or not streams:
                    write(with_input_fields(line, extra))
            progress.advance(task, samples)


def _sampling_options(greedy: bool, samples: int, **given: float | None) -> dict[str, Any]:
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


def _records(prompts: list[str] | None, path: Path | None) -> list[Record]:
    if path is not None and not prompts:
        return read_records(path, required="prompt")
    if prompts and path is None:
        return [Record({"prompt": prompt}, place="") for prompt in prompts]
    raise ValueError("give either --prompt or --input")


def _row_settings(record: Record, flags: dict[str, Any]) -> dict[str, Any]:
    """A record's own prefix, system message or alpha takes the place of the flag."""
    own = {name: record.fields.get(name) for name in flags}
    chosen = {name: flags[name] if own[name] in (None, "") else own[name] for name in flags}
    return {
        "prompt": record.fields["prompt"],
        "prefix": values.text("prefix", chosen["prefix"]),
        "system": values.text("system", chosen["system"]),
        "alpha": values.alpha(chosen["alpha"]),
    }


@contextlib.contextmanager
def _blaming(record: Record) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not record.place:
            raise
        raise ValueError(f"{record.place}: {error}") from error
