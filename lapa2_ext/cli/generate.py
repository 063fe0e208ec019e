"""`lapa2 generate`."""

import dataclasses
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from lapa2_ext.cli import config, flags, inputs
from lapa2_ext.jobs import processes
from lapa2_ext.jobs.method_flags import MethodFlags, MethodName


def generate(
    context: Context,
    config_path: config.Flag = None,
    prompt: flags.Prompt = None,
    input_path: flags.Input = None,
    prompt_column: flags.PromptColumn = "prompt",
    input_format: flags.Format = None,
    encoding: flags.Encoding = None,
    output: flags.Output = None,
    overwrite: flags.Overwrite = False,
    resume: flags.Resume = False,
    prefix: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="The wanted attribute: goes before the prompt, boosted."),
    ] = None,
    system: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="A system message to boost. The prompt is the user's turn."),
    ] = None,
    span: flags.Span = None,
    boost: flags.Boost = 1.0,
    guidance: flags.Guidance = 0.0,
    never: flags.Never = None,
    examples: flags.Examples = None,
    require: flags.Require = None,
    tries: flags.Tries = 6,
    fallback: flags.Fallback = None,
    heads: flags.Heads = None,
    prefill: flags.Prefill = False,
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
    floor: flags.Floor = None,
    alpha: flags.Alpha = None,
    bias: flags.Bias = None,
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
    model: flags.Model = None,
    samples: Annotated[int, Option(min=1, help="Texts for each prompt.")] = 1,
    seed: Annotated[
        int | None,
        Option(min=0, max=2**63 - 1, help="Makes the run repeatable.  [default: a random one]"),
    ] = None,
    greedy: flags.Greedy = False,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    max_new_tokens: flags.MaxNewTokens = 256,
    min_new_tokens: Annotated[int | None, Option(min=0, help="Write at least this many.")] = None,
    batch_size: Annotated[
        int | None,
        Option(
            min=1,
            help="Prompts at a time, with up to 16 samples each.  [default: 16 texts in all]",
        ),
    ] = None,
    device: flags.Device = "auto",
    dtype: flags.Precision = flags.DType.auto,
) -> None:
    """Continue prompts or chats while a prefix, system message or span keeps its hold.

    One text streams to the terminal. Several are written as JSON Lines.
    """
    file = config.Config(context, config_path)
    model, heads, seed = map(file.take, ("model", "heads", "seed"), (model, heads, seed))
    prefix, system = (
        prefix or flags.listed(file.take("prefix", None)),
        system or flags.listed(file.take("system", None)),
    )
    samples, batch_size = (
        file.take("num_return_sequences", samples),
        file.take("batch_size", batch_size),
    )
    reference_layout = file.take("reference_layout", reference_layout)
    options = flags.sampling_options(
        greedy, samples, temperature=temperature, top_k=top_k, top_p=top_p
    )
    options["max_new_tokens"] = max_new_tokens
    if min_new_tokens is not None:
        options["min_new_tokens"] = min_new_tokens
    inputs.require_output(
        output, overwrite, resume, input_path, examples, model, heads, prefixes, cocon, config_path
    )
    if (content or tau) and not cocon:
        raise ValueError("--content and --tau need --cocon, from `lapa2 train cocon`")
    if cocon and (
        method not in (None, "prompt") or prefixes or reference_layout or heads or guidance
    ):
        raise ValueError(
            "--cocon cannot go with --method, --prefixes, --reference-layout, --heads or --guidance"
        )
    own_columns = ["content"] if cocon else []
    records = inputs.prompt_records(
        prompt, input_path, prompt_column, input_format, encoding, *own_columns
    )
    methods = MethodFlags(method, prefix, system, against, strength, weight, prefixes, target)
    if (built := file.take("method", None)) is not None:
        own = MethodFlags.of(built, file.take("chat", False))
        methods = dataclasses.replace(
            own,
            against=against or own.against,
            weight=weight or own.weight,
            strength=own.strength if strength is None else strength,
        )

    from lapa2_ext.engine.engine import Engine
    from lapa2_ext.engine.streamer import ReplyPrinter
    from lapa2_ext.hf.quantize import precision_of
    from lapa2_ext.jobs.contents import ContentFlags
    from lapa2_ext.jobs.generation import Generation, recorded_options
    from lapa2_ext.jobs.rows import RowFlags, steering_of_flags
    from lapa2_ext.related.cocon.block import Block
    from lapa2_ext.related.cocon.engine import ContentEngine

    given: dict[str, Any] = {"boost": boost, "guidance": guidance, "never": never}
    given |= {"echo_guard": echo_guard, "anchor": anchor, "anchor_alpha": anchor_alpha}
    given |= {"require": require, "tries": tries, "fallback": fallback}
    given["examples"] = inputs.examples_in(examples, encoding)
    steering = steering_of_flags(floor, alpha, bias, heads, prefill, span, **given)
    rows, options = RowFlags(methods, file.take_steering(steering)), options | file.settings
    block = Block.load(cocon) if cocon else None
    if cocon:
        rows = ContentFlags(**vars(rows), path=cocon, contents=content or [], taus=tau or [])
    chat = boosts = rules = False
    for row in map(rows.row, records):
        has_messages = not isinstance(row.prompt, str)  # which have a warning of their own
        chat |= row.steering.is_chat(row.prompt)
        boosts |= any(row.steering.prefixes) or row.steering.has_rule(row.prompt) or has_messages
        rules |= row.steering.has_rule(row.prompt)
    rows = dataclasses.replace(rows, has_rules=rules)
    asks = alpha or floor or bias or prefill or guidance or heads or boost not in (0, 1)
    if asks and not (anchor or boosts or cocon):
        warnings.warn(
            "there is nothing to boost without --prefix, --system or --span", stacklevel=1
        )
    if method == "palette" and row.shown["against"] and not (greedy or temperature):
        warnings.warn("a rival flattens Palette's scores; try --temperature 0.2", stacklevel=1)

    name = model or (block.origin.name if block else flags.default_model(chat))
    with processes.joined(device) as own_device:
        network, tokenizer = inputs.load_model(name, own_device, dtype, heads)
        streams = (
            input_path is None and len(records) * samples == 1 and not (resume or processes.rank())
        )
        if streams:
            options["streamer"] = ReplyPrinter()
        options |= {"batch_size": batch_size, "reference_layout": reference_layout}
        engine = (
            ContentEngine(network, tokenizer, block, **options)
            if block
            else Engine(network, tokenizer, row.steering.method, **options)
        )
        settings: dict[str, Any] = {"reference_layout": reference_layout, "model": name}
        settings |= {"dtype": precision_of(network), "seed": seed}
        run = Generation(
            engine,
            records,
            rows,
            settings | recorded_options(file.settings),
            output if resume else None,
        )
        run.check_with(row.steering.prefixes, block.parameters() if block else ())
        if streams and not chat:
            print(row.prompt, end="", flush=True)
        run.run(output, resume, engine.scheduler.batch_size, streams)
