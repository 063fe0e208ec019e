"""`lapa2 explain`."""

import itertools
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from lapa2_ext.cli import config, flags, inputs
from lapa2_ext.jobs.method_flags import MethodFlags
from lapa2_ext.records.columns import MissingColumnError
from lapa2_ext.records.reader import Format, messages_in
from lapa2_ext.records.source import Record, Source, blaming


def explain(
    context: Context,
    config_path: config.Flag = None,
    prompt: Annotated[str | None, Option(help="A question, or a text to continue.")] = None,
    input_path: flags.Input = None,
    row: Annotated[
        int | None, Option(min=1, help="Which of the input's rows.  [default: 1]")
    ] = None,
    prompt_column: flags.PromptColumn = "prompt",
    input_format: flags.Format = None,
    encoding: flags.Encoding = None,
    reply: Annotated[
        str | None,
        Option(help="The reply to explain.  [default: the row's, the chat's last, or a new one]"),
    ] = None,
    check: Annotated[
        list[str] | None,
        Option(
            "--check",
            metavar="CHECK",
            help="Tells whether a rule is kept, such as 'words<40' or 'language:fr', and leaves "
            "the reply alone. Repeatable.",
        ),
    ] = None,
    prefix: flags.Prefix = None,
    system: flags.System = None,
    span: flags.Span = None,
    boost: flags.Boost = 1.0,
    guidance: flags.Guidance = 0.0,
    never: flags.Never = None,
    examples: flags.Examples = None,
    require: flags.Require = None,
    heads: flags.Heads = None,
    prefill: flags.Prefill = False,
    floor: flags.Floor = None,
    alpha: flags.Alpha = None,
    bias: flags.Bias = None,
    output: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="A page (.html), a figure (.png, .svg, .pdf) or data (.json). Repeatable.",
        ),
    ] = None,
    overwrite: flags.Overwrite = False,
    model: flags.Model = None,
    seed: Annotated[
        int | None, Option(min=0, max=2**63 - 1, help="Sample with this seed.  [default: greedy]")
    ] = None,
    max_new_tokens: flags.MaxNewTokens = 256,
    device: flags.Device = "auto",
    dtype: flags.Precision = flags.DType.auto,
) -> None:
    """Say which rules a reply keeps, whether the model used them, and what to try."""
    from lapa2_ext.checks.check import checks_from

    file = config.Config(context, config_path)
    model, heads, seed = map(file.take, ("model", "heads", "seed"), (model, heads, seed))
    prefix, system = file.take("prefix", prefix), file.take("system", system)
    checks = checks_from(check)
    record = _record(prompt, input_path, row, prompt_column, input_format, encoding)

    from lapa2_ext.engine.engine import Engine
    from lapa2_ext.explanation import explanation
    from lapa2_ext.explanation.explain import explain_prompt
    from lapa2_ext.jobs import cells
    from lapa2_ext.jobs.rows import RowFlags, steering_of_flags

    inputs.require_savable(
        explanation.SAVED_AS, output, overwrite, input_path, examples, model, heads
    )
    given: dict[str, Any] = {"boost": boost, "guidance": guidance, "never": never}
    given |= {"examples": inputs.examples_in(examples, encoding), "require": require}
    steering = file.take_steering(
        steering_of_flags(floor, alpha, bias, heads, prefill, span, **given)
    )
    own = RowFlags(
        MethodFlags(prefix=flags.listed(prefix), system=flags.listed(system)), steering
    ).row(record)
    with blaming(record.place):
        checks = checks_from(checks + cells.checks_of(record))
    name = model or flags.default_model(own.steering.is_chat(own.prompt))
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "do_sample": seed is not None}
    engine = Engine(*inputs.load_model(name, device, dtype, heads), **options | file.settings)
    is_result = cells.given(record, "format_version") is not None  # of `generate` or `compare`
    reply = cells.given(record, "text" if is_result else "reply") if reply is None else reply
    with blaming(record.place):
        found = explain_prompt(engine, own.prompt, own.steering, reply, seed, checks=checks)
    print(found)
    inputs.save(found.save, output)


def _record(
    prompt: str | None,
    path: Path | None,
    row: int | None,
    column: str,
    form: Format | None,
    encoding: str | None,
) -> Record:
    """One of the rows that `lapa2 generate` takes, or a file whose rows are one chat's messages."""
    file = None if path is None else Source(path, encoding)  # a pipe can be read only once
    try:
        records = inputs.prompt_records(
            flags.listed(prompt), file, column, form, encoding, "reply", "checks"
        )
    except ValueError as error:
        cause = error.__cause__
        if not (file and isinstance(cause, MissingColumnError) and "role" in cause.present):
            raise
        return Record({"messages": messages_in(file, form, encoding)}, file.name)
    if (row or 1) > len(records):
        raise ValueError(f"there is no row {row}: the input has {len(records)}")
    if row is None and len(records) > 1:
        print(f"explaining row 1 of {len(records)}; --row chooses another", file=sys.stderr)
    return next(itertools.islice(records, (row or 1) - 1, None))
