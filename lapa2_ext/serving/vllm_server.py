"""Starts `vllm serve` with our parts in it."""

import copy
from collections.abc import Sequence
from pathlib import Path

from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.common.startup import cli_env_setup
from vllm.logger import configure_logging_from_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

from lapa2_ext.serving import checkpoints, plugin


def run(
    arguments: Sequence[str], boost: float | None, heads: Path | None, file: Path | None
) -> None:
    """`arguments` are those of `vllm serve`. What would skip the bias is refused first."""
    cli_env_setup()
    parser, command = FlexibleArgumentParser(prog="lapa2"), ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(["serve", *arguments])
    if args.grpc or envs.VLLM_USE_RUST_FRONTEND:
        raise ValueError("lapa2 cannot steer behind vLLM's gRPC server or its Rust front end")
    vars(args).update(plugin.engine_arguments(vars(args), boost, heads, file))
    args.model, args.host = args.model_tag or args.model, args.host or "127.0.0.1"
    configure_logging_from_args(args)
    command.validate(args)
    config = AsyncEngineArgs.from_cli_args(copy.deepcopy(args)).create_engine_config()
    plugin.require_supported(config)
    checkpoints.heads_of(config)
    # Only a failure to load this would otherwise let the server run without it.
    import lapa2_ext.serving.endpoints  # noqa: F401

    command.cmd(args)
