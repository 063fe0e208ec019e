"""`lapa2 chat`."""

import secrets
from typing import Annotated, Any

import typer
from typer import Option

from lapa2_ext.cli import config, flags, inputs


def chat(
    context: typer.Context,
    config_path: config.Flag = None,
    system: flags.System = None,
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
    floor: flags.Floor = None,
    alpha: flags.Alpha = None,
    bias: flags.Bias = None,
    model: Annotated[
        str, Option(help="A Hugging Face name or a folder.")
    ] = flags.DEFAULT_CHAT_MODEL,
    seed: Annotated[
        int | None, Option(min=0, max=2**63 - 1, help="Repeats a conversation.")
    ] = None,
    greedy: flags.Greedy = False,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    max_new_tokens: flags.MaxNewTokens = 256,
    device: flags.Device = "auto",
    dtype: flags.InteractivePrecision = flags.DType.auto,
) -> None:
    """Talk to a model whose system message keeps its hold.

    Between turns, /why explains the last reply, /boost X sets the boost, /reset forgets the
    conversation, and /quit ends it. Ctrl-C drops the reply that is being written.
    """
    options = flags.sampling_options(greedy, 1, temperature=temperature, top_k=top_k, top_p=top_p)

    file = config.Config(context, config_path)
    model, heads, seed = map(file.take, ("model", "heads", "seed"), (model, heads, seed))
    system = file.take("system", system)

    from lapa2_ext.cli.conversation import Conversation
    from lapa2_ext.jobs.rows import steering_of_flags

    given: dict[str, Any] = {"boost": boost, "guidance": guidance, "never": never}
    given |= {"require": require, "tries": tries, "fallback": fallback}
    given["examples"] = inputs.examples_in(examples)
    steering = steering_of_flags(floor, alpha, bias, heads, prefill, span, **given)
    network, tokenizer = inputs.load_model(model, device, dtype, heads, is_interactive=True)
    if not tokenizer.chat_template:
        raise ValueError(f"model {model!r} has no chat template; try {flags.DEFAULT_CHAT_MODEL}")
    options |= {"max_new_tokens": max_new_tokens, "heads": heads, **steering.to_json()}
    options |= file.settings
    options["seed"] = secrets.randbits(32) if seed is None else seed
    if not Conversation(network, tokenizer, system=system, **options).run():
        raise typer.Exit(1)
