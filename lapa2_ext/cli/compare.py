"""`lapa2 compare`."""

import itertools
import shlex
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from lapa2_ext.cli import config, flags, inputs
from lapa2_ext.jobs.method_flags import MethodFlags
from lapa2_ext.records.source import blaming

if TYPE_CHECKING:
    from lapa2_ext.control.steering import Steering


def compare(
    context: Context,
    config_path: config.Flag = None,
    prompt: flags.Prompt = None,
    input_path: flags.Input = None,
    prompt_column: flags.PromptColumn = "prompt",
    input_format: flags.Format = None,
    encoding: flags.Encoding = None,
    prefix: flags.Prefix = None,
    system: flags.System = None,
    span: flags.Span = None,
    never: flags.Never = None,
    examples: flags.Examples = None,
    check: flags.Check = None,
    drift: Annotated[
        bool, Option("--drift", help="Put two turns that ignore the rule before each chat's own.")
    ] = False,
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
        list[Path] | None,
        Option(
            metavar="FILE",
            help="The figure (.png, .svg, .pdf), the replies (.jsonl, .csv, .tsv), all the data "
            "(.json) or the best settings (.toml). Repeatable.  "
            "[default: compare.png, unless there are checks]",
        ),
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

    With --check, or a column of checks, it counts the sound replies that pass each, tries repeating
    the rule too, and recommends a setting. Without, it draws the prefix's share of the attention as
    the text grows.
    """
    from lapa2_ext.checks.check import checks_from

    file = config.Config(context, config_path)
    model, heads, seed = map(file.take, ("model", "heads", "seed"), (model, heads, seed))
    prefix, system = file.take("prefix", prefix), file.take("system", system)
    checks, turns = (
        checks_from(check or file.settings.get("require")),
        inputs.examples_in(examples, encoding),
    )
    source = prompt, input_path, prompt_column, input_format, encoding
    records = [*inputs.prompt_records(*source, "checks")]
    inputs.require_extra("evaluate", "scipy")

    from lapa2_ext.comparison import report, runs
    from lapa2_ext.comparison.cases import Case
    from lapa2_ext.comparison.compare import usual_settings
    from lapa2_ext.engine.engine import Engine
    from lapa2_ext.evaluation.evaluate import evaluate
    from lapa2_ext.jobs import cells
    from lapa2_ext.jobs.rows import RowFlags, steering_of_flags

    common = steering_of_flags(heads=heads, prefill=prefill, span=span, never=never, examples=turns)
    common = file.take_steering(common)

    def steering_under(setting: dict[str, Any]) -> "Steering":
        own = steering_of_flags(heads=heads, **setting)
        names = ["schedule" if flag in ("floor", "bias") else flag for flag in setting]
        return common.replace(**{name: getattr(own, name) for name in names})

    def cases_under(setting: dict[str, Any]) -> list[Case]:
        steering = steering_under(setting)
        method, cases = MethodFlags(prefix=flags.listed(prefix), system=flags.listed(system)), []
        for row in map(RowFlags(method, steering).row, records):
            with blaming(row.record.place):
                case = Case(
                    row.prompt, row.steering, checks_from(checks + cells.checks_of(row.record))
                )
                cases.append(case.after_drift() if drift else case)
        return cases

    shared = cases_under({})
    has_checks = any(case.checks for case in shared)
    if has_checks and (judge or target or labels):
        raise ValueError("give either --check or a judge's --judge, --target and --labels")
    if guidance and not has_checks:
        raise ValueError("--guidance needs --check: it changes no share of the attention")
    output = output or [Path("compare.png")] * (not has_checks)
    inputs.require_savable(report.SAVED_AS, output, overwrite, input_path, examples, model, heads)
    if not has_checks and any(path.suffix.lower() == ".toml" for path in output):
        raise ValueError("without --check no setting wins, so there is no .toml to write")
    schedules = {"floor": floor, "alpha": alpha, "bias": bias}
    settings = _combinations(schedules, {"boost": boost}, {"guidance": guidance})
    for setting in settings:  # a bad one is refused before the model loads
        cases_under(setting)

    name = model or flags.default_model(any(x.steering.is_chat(x.prompt) for x in shared))
    options, boosted = runs.options_for(shared, max_new_tokens, samples), shared[0].boosted_texts
    options |= {"batch_size": batch_size} | file.settings
    engine = Engine(*inputs.load_model(name, device, dtype, heads), **options)
    named = {
        _name(x, has_checks) or runs.name_of_unchanged(shared): x
        for x in settings or usual_settings(has_checks, bool(heads), engine.model)
    }
    keywords = {name: steering_under(x).to_json() for name, x in named.items()}
    keywords[runs.PLAIN] = common.replace(boost=0).to_json()
    tried = {name: cases_under(x) for name, x in named.items()}
    judging: dict[str, Any] = {"judge": judge, "target": target, "device": device}
    judging |= {
        "labels": flags.split_labels(labels),
        "metrics": ["accuracy"] * bool(judge or target),
    }
    if judging["metrics"]:
        evaluate(["A judge that cannot work fails here."], prefix=" ".join(boosted), **judging)
    judging["metrics"] += ["perplexity", "repetition", "echo"]

    fixed = ["--prefill"] * prefill + ["--heads", str(heads)] * bool(heads)
    fixed += ["--examples", str(examples)] * bool(examples)
    fixed += [word for text in never or () for word in ("--never", text)]
    texts = len(shared) * engine.samples
    found = report.Comparison(
        runs.Runner(engine, seed, judging).run(shared, tried),
        drift,
        {
            x: shlex.join([*(_name(y, True) or "--boost 1").split(), *fixed])
            for x, y in named.items()
        },
        f'"{textwrap.shorten(" | ".join(boosted), 80)}" on {name}, {texts} texts for each setting',
        keywords,
        {"prefix": prefix, "system": system, "heads": heads} | options,
        name,
    )
    print(found)
    inputs.save(found.save, output)


def _combinations(*factors: Mapping[str, Sequence[float] | None]) -> list[dict[str, float]]:
    """Every choice of one flag and value from each factor that has any."""
    choices = [[{flag: x} for flag, own in one.items() for x in own or ()] for one in factors]
    combinations = itertools.product(*filter(None, choices)) if any(choices) else ()
    return [{flag: x for part in parts for flag, x in part.items()} for parts in combinations]


def _name(setting: dict[str, float], as_flags: bool) -> str:
    dashes, joint = ("--", " ") if as_flags else ("", ", ")
    return joint.join(f"{dashes}{flag} {x:g}" for flag, x in setting.items())
