"""`lapa2 generate`."""

import math
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lapa2_ext.cli.common import (
    DEFAULT_CHAT_MODEL,
    DEFAULT_MODEL,
    DeviceOption,
    DType,
    DTypeOption,
    FormatOption,
    InputOption,
    ModelOption,
    OutputOption,
    OverwriteOption,
    PromptColumnOption,
    PromptOption,
    ResumeOption,
    load_model,
    prompt_records,
    require_output,
)
from lapa2_ext.cli.method_flags import MethodFlags, MethodName


def generate(
    prompt: PromptOption = None,
    input_path: InputOption = None,
    prompt_column: PromptColumnOption = "prompt",
    input_format: FormatOption = None,
    output: OutputOption = None,
    overwrite: OverwriteOption = False,
    resume: ResumeOption = False,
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
    cocon: Annotated[Path | None, Option(help="A block from `lapa2 train cocon`.")] = None,
    content: Annotated[
        list[str] | None, Option(help="For --cocon: a text to work in. Repeatable.")
    ] = None,
    tau: Annotated[
        list[float] | None, Option(help="A bias on all contents, or one for each.  [default: 0]")
    ] = None,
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
    require_output(output, overwrite, resume)
    if (content or tau) and not cocon:
        raise ValueError("--content and --tau need --cocon, from `lapa2 train cocon`")
    if cocon and (method not in (None, "prompt") or prefixes or reference_layout):
        raise ValueError("--cocon cannot go with --method, --prefixes or --reference-layout")
    own_columns = ["content"] if cocon else []
    records = prompt_records(prompt, input_path, prompt_column, input_format, *own_columns)
    flags = MethodFlags(method, prefix, system, against, strength, weight, prefixes, target)

    from transformers import TextStreamer

    from lapa2_ext.cli.contents import ContentSteering
    from lapa2_ext.cli.generation import Generation
    from lapa2_ext.cli.rows import Steering, schedule_of
    from lapa2_ext.cocon.block import Block
    from lapa2_ext.cocon.job import ContentJob
    from lapa2_ext.decoding import processes
    from lapa2_ext.decoding.job import Job

    schedule = schedule_of(floor, alpha, bias, echo_guard)
    steering = Steering(flags, schedule, alpha, anchor, anchor_alpha)
    block = Block.load(cocon) if cocon else None
    if cocon:
        named = (floor, alpha, bias) != (None, None, None)
        steering = ContentSteering(
            **vars(steering), path=cocon, contents=content or [], taus=tau or [], scheduled=named
        )
    chat = boosts = False
    for order in map(steering.order, records):
        chat, boosts = chat or order.request.chat, boosts or any(order.request.prefixes)
    if (alpha or floor or bias) and not (anchor or boosts or cocon):
        warnings.warn("there is nothing to boost without --prefix or --system", stacklevel=1)
    if method == "palette" and order.flags.fields()["against"] and not (greedy or temperature):
        warnings.warn("a rival flattens Palette's scores; try --temperature 0.2", stacklevel=1)

    name = model or (block.origin.name if block else DEFAULT_CHAT_MODEL if chat else DEFAULT_MODEL)
    with processes.joined() as team:
        network, tokenizer = load_model(name, team.own_device(device), dtype)
        streams = input_path is None and len(records) * samples == 1 and team.leads and not resume
        if streams:
            plain = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
            options["streamer"] = TextStreamer(tokenizer, skip_prompt=True, **plain)
        job = (
            ContentJob(network, tokenizer, options, schedule, block)
            if block
            else Job(
                network, tokenizer, options, order.flags.built, schedule, None, reference_layout
            )
        )
        settings: dict[str, Any] = {"reference_layout": reference_layout, "model": name}
        settings |= {"dtype": str(network.dtype).removeprefix("torch."), "seed": seed}
        run = Generation(job, lambda: map(steering.order, records), team, settings)
        run.check_with(network, order.request.prefixes, block.parameters() if block else ())
        if streams and not chat:
            print(order.request.prompt, end="", flush=True)
        run.run(output, resume, job.batch_rows(batch_size), streams)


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
