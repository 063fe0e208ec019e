"""`lapa2 generate`."""

import dataclasses
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lapa2_ext.cli import steering_options as shared
from lapa2_ext.cli.common import (
    DEFAULT_CHAT_MODEL,
    DEFAULT_MODEL,
    DeviceOption,
    DType,
    DTypeOption,
    EncodingOption,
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
from lapa2_ext.jobs import processes
from lapa2_ext.jobs.method_flags import MethodFlags, MethodName


def generate(
    prompt: PromptOption = None,
    input_path: InputOption = None,
    prompt_column: PromptColumnOption = "prompt",
    input_format: FormatOption = None,
    encoding: EncodingOption = None,
    output: OutputOption = None,
    overwrite: OverwriteOption = False,
    resume: ResumeOption = False,
    prefix: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="The wanted attribute: goes before the prompt, boosted."),
    ] = None,
    system: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="A system message to boost. The prompt is the user's turn."),
    ] = None,
    span: shared.SpanOption = None,
    boost: shared.BoostOption = 1.0,
    guidance: shared.GuidanceOption = 0.0,
    never: shared.NeverOption = None,
    heads: shared.HeadsOption = None,
    prefill: shared.PrefillOption = False,
    method: Annotated[
        MethodName | None,
        Option(help="The prefix method.  [default: prompt, or as --prefixes were trained]"),
    ] = None,
    against: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="A rival prefix or label, for air and palette. Repeatable."),
    ] = None,
    strength: Annotated[
        float | None, Option(help="The method's strength.  [default: preadd 2, air 140]")
    ] = None,
    weight: Annotated[
        list[float] | None,
        Option(metavar="X", help="For palette: one for each --prefix, then each --against."),
    ] = None,
    prefixes: Annotated[
        Path | None, Option(help="Soft prefixes from `lapa2 train prefix`, or a PEFT adapter.")
    ] = None,
    target: Annotated[str | None, Option(help="The wanted label among --prefixes.")] = None,
    cocon: Annotated[Path | None, Option(help="A block from `lapa2 train cocon`.")] = None,
    content: Annotated[
        list[str] | None, Option(metavar="TEXT", help="For --cocon: a text to work in. Repeatable.")
    ] = None,
    tau: Annotated[
        list[float] | None,
        Option(metavar="X", help="A bias on all contents, or one for each.  [default: 0]"),
    ] = None,
    floor: shared.FloorOption = None,
    alpha: shared.AlphaOption = None,
    bias: shared.BiasOption = None,
    echo_guard: Annotated[
        bool | None,
        Option(help="Keep the prefix from being recited.  [default: only a label]"),
    ] = None,
    anchor: Annotated[bool, Option("--anchor", help="Boost the prompt as well.")] = False,
    anchor_alpha: Annotated[
        float | None, Option(help="The anchor's strength.  [default: --alpha, or else 0.5]")
    ] = None,
    reference_layout: Annotated[
        bool, Option("--reference-layout", help="Use the spans of the LaPA² authors' code.")
    ] = False,
    model: ModelOption = None,
    samples: Annotated[int, Option(min=1, help="Texts for each prompt.")] = 1,
    seed: Annotated[
        int | None,
        Option(min=0, max=2**63 - 1, help="Makes the run repeatable.  [default: a random one]"),
    ] = None,
    greedy: shared.GreedyOption = False,
    temperature: shared.TemperatureOption = None,
    top_k: shared.TopKOption = None,
    top_p: shared.TopPOption = None,
    max_new_tokens: shared.MaxNewTokensOption = 256,
    min_new_tokens: Annotated[int | None, Option(min=0, help="Write at least this many.")] = None,
    batch_size: Annotated[
        int | None,
        Option(
            min=1,
            help="Prompts at a time, with up to 16 samples each.  [default: 16 texts in all]",
        ),
    ] = None,
    device: DeviceOption = "auto",
    dtype: DTypeOption = DType.auto,
) -> None:
    """Continue prompts or chats while a prefix, system message or span keeps its hold.

    One text streams to the terminal. Several are written as JSON Lines.
    """
    options = shared.sampling_options(
        greedy, samples, temperature=temperature, top_k=top_k, top_p=top_p
    )
    options["max_new_tokens"] = max_new_tokens
    if min_new_tokens is not None:
        options["min_new_tokens"] = min_new_tokens
    require_output(output, overwrite, resume, input_path, model, heads, prefixes, cocon)
    if (content or tau) and not cocon:
        raise ValueError("--content and --tau need --cocon, from `lapa2 train cocon`")
    if cocon and (
        method not in (None, "prompt") or prefixes or reference_layout or heads or guidance
    ):
        raise ValueError(
            "--cocon cannot go with --method, --prefixes, --reference-layout, --heads or --guidance"
        )
    own_columns = ["content"] if cocon else []
    records = prompt_records(
        prompt, input_path, prompt_column, input_format, encoding, *own_columns
    )
    methods = MethodFlags(method, prefix, system, against, strength, weight, prefixes, target)

    from transformers import TextStreamer

    from lapa2_ext.cocon.block import Block
    from lapa2_ext.cocon.engine import ContentEngine
    from lapa2_ext.engine.engine import Engine
    from lapa2_ext.jobs.contents import ContentFlags
    from lapa2_ext.jobs.generation import Generation
    from lapa2_ext.jobs.rows import RowFlags, has_rule
    from lapa2_ext.jobs.schedule_flags import ScheduleFlags, fields_of

    schedule_flags = ScheduleFlags(floor, alpha, bias, echo_guard, prefill, heads)
    schedule, _ = schedule_flags.schedules()
    named = fields_of(schedule) if schedule_flags.names_one else None
    flags = RowFlags(
        methods, schedule_flags, named, span, boost, anchor, anchor_alpha, guidance, never, False
    )
    block = Block.load(cocon) if cocon else None
    if cocon:
        flags = ContentFlags(**vars(flags), path=cocon, contents=content or [], taus=tau or [])
    chat = boosts = rules = False
    for row in map(flags.row, records):
        has_messages = not isinstance(row.prompt, str)  # which have a warning of their own
        chat |= row.steering.chat or has_messages
        boosts |= any(row.steering.prefixes) or bool(row.steering.spans) or has_messages
        rules |= has_rule(row.prompt, row.steering)
    flags = dataclasses.replace(flags, has_rules=rules)
    asks = alpha or floor or bias or prefill or guidance or heads or boost not in (0, 1)
    if asks and not (anchor or boosts or cocon):
        warnings.warn(
            "there is nothing to boost without --prefix, --system or --span", stacklevel=1
        )
    if method == "palette" and row.shown["against"] and not (greedy or temperature):
        warnings.warn("a rival flattens Palette's scores; try --temperature 0.2", stacklevel=1)

    name = model or (block.origin.name if block else DEFAULT_CHAT_MODEL if chat else DEFAULT_MODEL)
    with processes.joined(device) as own_device:
        network, tokenizer = load_model(name, own_device, dtype)
        streams = (
            input_path is None and len(records) * samples == 1 and not (resume or processes.rank())
        )
        if streams:
            options["streamer"] = TextStreamer(tokenizer, skip_prompt=True, **shared.PLAIN_TEXT)
        engine = (
            ContentEngine(network, tokenizer, options, block)
            if block
            else Engine(network, tokenizer, options, row.method, None, reference_layout, heads)
        )
        settings: dict[str, Any] = {"reference_layout": reference_layout, "model": name}
        settings |= {"dtype": str(network.dtype).removeprefix("torch."), "seed": seed}
        run = Generation(engine, records, flags, settings)
        run.check_with(row.steering.prefixes, block.parameters() if block else ())
        if streams and not chat:
            print(row.prompt, end="", flush=True)
        run.run(output, resume, engine.batch_rows(batch_size), streams)
