"""`lapa2 compare`."""

import functools
import textwrap
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lapa2_ext.cli import flags, inputs
from lapa2_ext.jobs.method_flags import MethodFlags
from lapa2_ext.records.outputs import require_writable
from lapa2_ext.records.source import blaming

_TEXTS = 16


def compare(
    prompt: flags.Prompt = None,
    input_path: flags.Input = None,
    prompt_column: flags.PromptColumn = "prompt",
    input_format: flags.Format = None,
    encoding: flags.Encoding = None,
    prefix: Annotated[str | None, Option(help="Goes before the prompt, and is boosted.")] = None,
    system: Annotated[str | None, Option(help="A system message to boost.")] = None,
    span: flags.Span = None,
    check: flags.Check = None,
    boost: Annotated[
        list[float] | None, Option(metavar="X", help="A boost to try on each setting. Repeatable.")
    ] = None,
    guidance: Annotated[
        list[float] | None, Option(metavar="X", help="A guidance to try, with --check. Repeatable.")
    ] = None,
    heads: flags.Heads = None,
    prefill: flags.Prefill = False,
    floor: Annotated[
        list[float] | None,
        Option(metavar="X", help="A share floor to try, usually 0.1 to 0.3. Repeatable."),
    ] = None,
    alpha: Annotated[
        list[float] | None,
        Option(metavar="X", help="An alpha to try, usually 0.25 to 1. Repeatable."),
    ] = None,
    bias: Annotated[
        list[float] | None,
        Option(metavar="X", help="A constant bias to try, usually 0.5 to 2. Repeatable."),
    ] = None,
    judge: flags.Judge = None,
    target: flags.Target = None,
    labels: flags.Labels = None,
    output: Annotated[
        Path | None,
        Option(help="The figure: .png, .svg or .pdf.  [default: compare.png, unless --check]"),
    ] = None,
    overwrite: flags.Overwrite = False,
    model: flags.Model = None,
    samples: Annotated[
        int | None,
        Option(min=1, help="Texts for each prompt.  [default: 16 in all; with --check, 1, greedy]"),
    ] = None,
    max_new_tokens: Annotated[
        int, Option(min=2, help="Every text gets this many; with --check, at most.")
    ] = 256,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="The same for every setting.")] = 0,
    batch_size: Annotated[int | None, Option(min=1, help="Prompts at a time.")] = None,
    device: flags.Device = "auto",
    dtype: flags.Precision = flags.DType.auto,
) -> None:
    """Try your prefix or chats without steering and under several settings.

    With --check, it counts the sound replies that pass, tries repeating the rule too, and
    recommends a setting. Without, it draws the prefix's share of the attention as the text grows.
    """
    from lapa2_ext.evaluation.checks import checks_from

    checks, output = checks_from(check), output or (None if check else Path("compare.png"))
    if check and (judge or target or labels):
        raise ValueError("give either --check or a judge's --judge, --target and --labels")
    if guidance and not check:
        raise ValueError("--guidance needs --check: it changes no share of the attention")
    if output and output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--output is the figure, so it must end in .png, .svg or .pdf: {output}")
    records = inputs.prompt_records(prompt, input_path, prompt_column, input_format, encoding)
    inputs.require_extra("evaluate", "scipy")
    if output:
        require_writable(output, overwrite, input_path, model, heads)
        inputs.require_extra("evaluate", "matplotlib")

    from lapa2_ext.cli import printing
    from lapa2_ext.engine.engine import Engine
    from lapa2_ext.evaluation.evaluate import evaluate
    from lapa2_ext.jobs import comparison
    from lapa2_ext.jobs.rows import InputRow, RowFlags, steering_of_flags

    method = MethodFlags(prefix=_listed(prefix), system=_listed(system))

    def rows_under(setting: dict[str, Any]) -> list[InputRow]:
        steering = steering_of_flags(heads=heads, prefill=prefill, span=span, **setting)
        return [*map(RowFlags(method, steering).row, records)]

    schedules = {"floor": floor, "alpha": alpha, "bias": bias}
    settings = comparison.settings_to_try(schedules, {"boost": boost}, {"guidance": guidance})
    usual = comparison.USUAL_FOR_CHECKS if checks else comparison.USUAL_FOR_SHARES
    settings = settings or [x for x in usual if not (heads and "alpha" in x)]
    plain, tried = rows_under({}), {_name(x, bool(checks)): rows_under(x) for x in settings}
    for row in plain:
        with blaming(row.record.place):
            comparison.boosted_texts(row)
    is_chat = any(row.steering.is_chat(row.prompt) for row in plain)
    name = model or (flags.DEFAULT_CHAT_MODEL if is_chat else flags.DEFAULT_MODEL)
    network, tokenizer = inputs.load_model(name, device, dtype, heads)

    options: dict[str, Any] = {"max_new_tokens": max_new_tokens}
    if checks:
        options |= {"do_sample": bool(samples), "num_return_sequences": samples or 1}
    else:
        options |= {"do_sample": True, "min_new_tokens": max_new_tokens}
        options["num_return_sequences"] = samples or -(-_TEXTS // len(plain))
    runs = comparison.Comparison(
        Engine(network, tokenizer, options), plain, tried, batch_size, seed
    )
    if checks:
        outcomes = runs.by_checks(checks)
        fixed = ["--prefill"] * prefill + ["--heads", str(heads)] * bool(heads)
        printing.show_outcomes(outcomes, fixed)
        if output:
            from lapa2_ext.evaluation.charts import draw_checks

            draw_checks({name: x.verdicts for name, x in outcomes.items()}, output)
        return

    from lapa2_ext.evaluation.charts import draw

    assert output is not None
    measure = functools.partial(
        evaluate, judge=judge, target=target, labels=flags.split_labels(labels), device=device
    )
    judged, boosted = ["accuracy"] if judge or target else [], comparison.boosted_texts(plain[0])
    if judged:
        measure(["A judge that cannot work fails here."], metrics=judged, prefix=boosted[0])
    metrics = [*judged, "perplexity", "repetition", "echo"]
    found = runs.by_shares(lambda x: measure([y | {"model": name} for y in x], metrics=metrics))
    printing.show_runs(found)
    shown = textwrap.shorten(" | ".join(boosted), 80)
    draw(found, f'"{shown}" on {name}, {found[0].figures["texts"]} texts for each setting', output)
    print(f"\nwrote {output}")


def _listed(text: str | None) -> list[str] | None:
    return None if text is None else [text]


def _name(setting: dict[str, float], as_flags: bool) -> str:
    if as_flags:
        return " ".join(f"--{flag} {x:g}" for flag, x in setting.items()) or "the default"
    words = [f"{flag} {x:g}" for flag, x in setting.items()]
    return ", ".join(words if setting.keys() - {"boost"} else ["default", *words])
