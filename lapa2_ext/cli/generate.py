"""`lapa2 generate`."""

import contextlib
import math
import secrets
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from lapa2_ext.cli.common import (
    DEFAULT_CHAT_MODEL,
    DEFAULT_MODEL,
    DeviceOption,
    DType,
    DTypeOption,
    InputOption,
    ModelOption,
    OverwriteOption,
    PromptOption,
    load_model,
    prompt_records,
)
from lapa2_ext.cli.method_flags import MethodFlags, MethodName
from lapa2_ext.control import values
from lapa2_ext.records.reader import Record
from lapa2_ext.records.writer import open_results, require_writable, with_input_fields

if TYPE_CHECKING:
    from lapa2_ext.control.schedules import Schedule
    from lapa2_ext.decoding.layout import Row

_ROW_SETTINGS = ("prompt", "prefix", "system", "alpha")
_RECORDED_OPTIONS = ("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p")


def generate(
    prompt: PromptOption = None,
    input_path: InputOption = None,
    output: Annotated[Path | None, Option(help="Write the results here, as JSON Lines.")] = None,
    overwrite: OverwriteOption = False,
    prefix: Annotated[
        list[str] | None, Option(help="The wanted attribute: goes before the prompt, boosted.")
    ] = None,
    system: Annotated[
        list[str] | None, Option(help="A system message to boost. The prompt is the user's turn.")
    ] = None,
    method: Annotated[
        MethodName | None, Option(help="[default: prompt; with --prefixes, as they were trained]")
    ] = None,
    against: Annotated[
        list[str] | None, Option(help="A rival prefix or label, for air and palette. Repeatable.")
    ] = None,
    strength: Annotated[
        float | None, Option(help="The method's own.  [default: preadd 2, air 140]")
    ] = None,
    weight: Annotated[
        list[float] | None, Option(help="For palette: one for each --prefix, then each --against.")
    ] = None,
    prefixes: Annotated[
        Path | None, Option(help="Soft prefixes from `lapa2 train prefix`, or a PEFT adapter.")
    ] = None,
    target: Annotated[str | None, Option(help="The wanted label among --prefixes.")] = None,
    floor: Annotated[
        float | None,
        Option(help="Instead of the default rule, hold about this share in every layer."),
    ] = None,
    alpha: Annotated[float | None, Option(help="Use the paper's rule instead. 0 is off.")] = None,
    bias: Annotated[float | None, Option(help="Use a constant bias instead.")] = None,
    echo_guard: Annotated[
        bool | None,
        Option(
            help="Keep the prefix from being recited.  [default: on, except with --alpha or --bias]"
        ),
    ] = None,
    anchor: Annotated[bool, Option("--anchor", help="Boost the prompt as well.")] = False,
    anchor_alpha: Annotated[
        float | None, Option(help="Turns the anchor on.  [default: --alpha, or else 0.5]")
    ] = None,
    reference_layout: Annotated[
        bool, Option("--reference-layout", help="Use the spans of the LaPA² authors' code.")
    ] = False,
    model: ModelOption = None,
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
    device: DeviceOption = "auto",
    dtype: DTypeOption = DType.auto,
) -> None:
    """Continue prompts while a prefix or system message keeps its hold.

    One text streams to the terminal. Several are written as JSON Lines.
    """
    options = _sampling_options(greedy, samples, temperature=temperature, top_k=top_k, top_p=top_p)
    options["max_new_tokens"] = max_new_tokens
    if min_new_tokens is not None:
        options["min_new_tokens"] = min_new_tokens
    records = prompt_records(prompt, input_path)
    if output is not None:
        require_writable(output, overwrite)
    flags = MethodFlags(method, prefix, system, against, strength, weight, prefixes, target)

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress
    from transformers import TextStreamer

    from lapa2_ext.decoding.job import Job
    from lapa2_ext.decoding.layout import Request

    schedule = _schedule(floor, alpha, bias, echo_guard)
    row_flags, requests = [], []
    for record in records:
        with _blaming(record):
            own = {name: value for name, value in record.fields.items() if value not in (None, "")}
            mine = flags.with_own(own.get("prefix"), own.get("system"))
            own_alpha = values.alpha(own.get("alpha", None if schedule.echo_guard else alpha))
            anchored = values.anchor_alpha(
                anchor, anchor_alpha, values.alpha(own.get("alpha", alpha))
            )
            text, branches = record.fields["prompt"], tuple(mine.built.branches())
            row_flags.append(mine)
            requests.append(Request(text, branches, bool(mine.system), own_alpha, anchored))
    if (alpha or floor or bias) and not anchor and not any(any(r.prefixes) for r in requests):
        warnings.warn("there is nothing to boost without --prefix or --system", stacklevel=1)
    if method == "palette" and row_flags[0].fields()["against"] and not greedy and not temperature:
        warnings.warn("a rival flattens Palette's scores; try --temperature 0.2", stacklevel=1)

    name = model or (DEFAULT_CHAT_MODEL if any(r.chat for r in requests) else DEFAULT_MODEL)
    network, tokenizer = load_model(name, device, dtype)
    streams = input_path is None and len(records) * samples == 1
    if streams:
        options["streamer"] = TextStreamer(
            tokenizer,
            skip_prompt=True,
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
    job = Job(
        network, tokenizer, options, row_flags[0].built, schedule, reference_layout=reference_layout
    )
    rows = []
    for record, request in zip(records, requests, strict=True):
        with _blaming(record):
            rows.append(job.lay_out(request))

    seed = secrets.randbits(32) if seed is None else seed
    settings = {
        "reference_layout": reference_layout,
        "model": name,
        "dtype": str(network.dtype).removeprefix("torch."),
        "seed": seed,
        "greedy": not job.setting("do_sample"),
        **{option: job.setting(option) for option in _RECORDED_OPTIONS},
    }
    if streams and not requests[0].chat:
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
        finished = job.run(rows, batch_size, seed)
        for record, mine, (row, results) in zip(records, row_flags, finished, strict=True):
            extra = {key: value for key, value in record.fields.items() if key not in _ROW_SETTINGS}
            for number, result in enumerate(results):
                line = {"prompt": result.prompt, "text": result.text, "sample": number}
                line |= mine.fields() | _boost_fields(row, schedule) | settings
                if output is not None or not streams:
                    write(with_input_fields(line, extra))
            progress.advance(task, samples)


def _schedule(
    floor: float | None, alpha: float | None, bias: float | None, echo_guard: bool | None
) -> "Schedule":
    from lapa2_ext.control.schedules import Constant, HeadFloor, LengthAware, ShareFloor

    given = {"--floor": floor, "--alpha": alpha, "--bias": bias}
    if len(flags := [flag for flag, value in given.items() if value is not None]) > 1:
        raise ValueError(f"give {flags[0]} or {flags[1]}, not both")
    if alpha is not None:
        return LengthAware(alpha, bool(echo_guard))
    if bias is not None:
        return Constant(bias, bool(echo_guard))
    guard = echo_guard is not False
    return HeadFloor(echo_guard=guard) if floor is None else ShareFloor(floor, guard)


def _boost_fields(row: "Row", schedule: "Schedule") -> dict[str, Any]:
    alpha, anchor_alpha = row.request.alpha if row.boosted else 0.0, row.request.anchor_alpha
    return {
        "alpha": alpha,
        "schedule": {"name": type(schedule).__name__, **vars(schedule)} if alpha is None else None,
        "anchor": anchor_alpha is not None,
        "anchor_alpha": anchor_alpha,
    }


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


@contextlib.contextmanager
def _blaming(record: Record) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not record.place:
            raise
        raise ValueError(f"{record.place}: {error}") from error
