"""`lapa2 serve`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def serve(
    context: Context,
    model: Annotated[str, Argument(help="A Hugging Face name or a folder.")],
    boost: Annotated[
        float | None,
        Option(
            help="Boost every chat's system message by this much, unless its request says more."
        ),
    ] = None,
    heads: Annotated[
        Path | None,
        Option(help="A file from `lapa2 calibrate`, to use in the place of the default."),
    ] = None,
) -> None:
    """Serve a model behind vLLM's OpenAI API, with settings in each request's `lapa2` key.

    Further flags, such as --port, go to `vllm serve`. The default --host is 127.0.0.1.
    """
    from lapa2_ext.serving import plugin

    plugin.require_vllm()
    plugin.ask_for_plugin()
    from lapa2_ext.serving import server

    server.run([model, *context.args], boost, heads)
