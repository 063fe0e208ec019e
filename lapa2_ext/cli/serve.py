"""`lapa2 serve`."""

import argparse
import itertools
import os
import socket
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from lapa2_ext.cli import config, flags, inputs

SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


class EngineName(StrEnum):
    auto = "auto"
    vllm = "vllm"
    lapa2 = "lapa2"


def serve(
    context: Context,
    config_path: config.Flag = None,
    engine: Annotated[
        EngineName, Option(help="auto is vllm where that can serve, and else lapa2, our own.")
    ] = EngineName.auto,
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
    """Serve a model behind OpenAI's API, with settings from a file and from each request.

    MODEL is a Hugging Face name or a folder, and by default the file's. Both engines take --host
    (127.0.0.1), --port (8000), --api-key, --dtype and --served-model-name. Ours also takes
    --device, --dtype int8 and --cache-tokens (32768). Under vLLM, every further flag goes to
    `vllm serve`. A request's settings are in its `lapa2` key.
    """
    arguments = [*context.args]
    if config_path is not None and config_path.suffix in (".yaml", ".yml"):  # vLLM's own kind
        arguments, config_path = [*arguments, "--config", str(config_path)], None
    file = config.Config(context, config_path).settings
    file |= {name: x for name, x in (("boost", boost), ("heads", heads)) if x is not None}
    if config_path and "model" in file and (not arguments or arguments[0].startswith("-")):
        # A folder also goes by its path from the file. A later flag of the same name wins.
        written = file["model"].removeprefix(f"{config_path.absolute().parent}{os.sep}")
        arguments[:0] = [
            file["model"],
            "--served-model-name",
            *dict.fromkeys([written, file["model"]]),
        ]
    reason = "--engine asks for it" if engine == "lapa2" else _why_not_vllm(file, arguments)
    if reason and engine == "vllm":
        raise RuntimeError(reason)
    if reason:
        print(f"serving with our own engine, and not with vLLM: {reason}", file=sys.stderr)
        _serve_ourselves(file, arguments)
        return
    print("serving with vLLM", file=sys.stderr)
    from lapa2_ext.serving import vllm_server

    vllm_server.run(arguments, boost, file.get("heads"), config_path)


def _why_not_vllm(file: dict[str, Any], arguments: list[str]) -> str | None:
    from lapa2_ext.serving import plugin
    from lapa2_ext.serving.defaults import Defaults

    try:
        plugin.require_vllm()
        Defaults(file).require_vllm_can_run()
        plugin.ask_for_plugin()
    except (RuntimeError, ValueError) as error:
        return str(error)
    for flag in {x.partition("=")[0] for x in arguments} & {"--device", "--cache-tokens"}:
        return f"vLLM takes no {flag}"
    if "--dtype=int8" in arguments or ("--dtype", "int8") in itertools.pairwise(arguments):
        return "vLLM takes no --dtype int8"
    from vllm.platforms import current_platform

    return "vLLM finds no device that it runs on" if current_platform.is_unspecified() else None


def _serve_ourselves(file: dict[str, Any], arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("lapa2 serve", allow_abbrev=False, exit_on_error=False)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--api-key", nargs="+", default=os.environ.get("VLLM_API_KEY", "").split())
    parser.add_argument("--served-model-name", nargs="+")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", choices=[*map(str, flags.DType)], default="auto")
    parser.add_argument("--cache-tokens", type=int, default=32_768)
    try:
        options, others = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise ValueError(str(error)) from None
    if others:
        raise ValueError(
            f"our own engine takes no {others[0]}; `lapa2 serve --help` lists its flags"
        )
    if not all(key.strip() for key in options.api_key) or options.cache_tokens < 1:
        raise ValueError("--api-key cannot be empty, and --cache-tokens must be at least 1")
    if options.model is None:
        raise ValueError("name a model, or give --config with a file that does")
    for module in ("fastapi", "uvicorn"):
        inputs.require_extra("serve", module)
    import uvicorn

    from lapa2_ext.serving.local.app import app_for
    from lapa2_ext.serving.local.replies import Replier

    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:  # before the model loads
        listener = socket.create_server((options.host, options.port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        raise ValueError(f"cannot listen on {options.host}, port {options.port}: {error}") from None
    with listener:
        loaded = inputs.load_model(
            options.model, options.device, flags.DType(options.dtype), is_interactive=True
        )
        names = options.served_model_name or [options.model]
        app = app_for(Replier(*loaded, file, options.cache_tokens), names, options.api_key)
        print(f"listening on http://{options.host}:{listener.getsockname()[1]}/v1", file=sys.stderr)
        settings = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)
        uvicorn.Server(settings).run([listener])
