"""The entry point: its subcommands, and errors and warnings as single lines."""

import inspect
import io
import sys
import warnings
from collections.abc import Callable
from typing import Any

import typer

from lapa2_ext.cli import serve
from lapa2_ext.cli import xl as xl_commands
from lapa2_ext.cli.calibrate import calibrate
from lapa2_ext.cli.chat import chat
from lapa2_ext.cli.compare import compare
from lapa2_ext.cli.doctor import doctor
from lapa2_ext.cli.evaluate import evaluate
from lapa2_ext.cli.explain import explain
from lapa2_ext.cli.generate import generate
from lapa2_ext.cli.inputs import report
from lapa2_ext.cli.summarize import summarize
from lapa2_ext.cli.train_cocon import cocon
from lapa2_ext.cli.train_prefix import prefix
from lapa2_ext.cli.train_summarizer import summarizer
from lapa2_ext.cli.train_xl import xl


def _group(summary: str, *functions: Callable[..., None], **options: Any) -> typer.Typer:
    app = typer.Typer(
        help=summary, short_help=summary, no_args_is_help=True, rich_markup_mode=None, **options
    )
    for function in functions:
        _add(app, function)
    return app


def _add(app: typer.Typer, function: Callable[..., None], **options: Any) -> None:
    """The list of commands shows all of the docstring's first paragraph."""
    summary = (inspect.getdoc(function) or "").partition("\n\n")[0]
    app.command(short_help=summary, **options)(function)


app = _group(
    "Keep a prefix or system prompt in control of a long generation (LaPA²).",
    *(generate, chat, explain, compare, evaluate, calibrate, summarize, doctor),
    add_completion=False,
    pretty_exceptions_enable=False,
)
_add(app, serve.serve, context_settings=serve.SETTINGS, options_metavar="[MODEL] [OPTIONS]")
app.add_typer(_group("Train on your own data.", prefix, summarizer, cocon, xl), name="train")
app.add_typer(_group("Use a Transformer-XL.", xl_commands.score, xl_commands.generate), name="xl")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a reply may hold what the locale cannot encode
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: report("warning", message)
        try:
            app(prog_name="lapa2")
        except OSError as error:
            report("error", f"{error.filename}: {error.strerror}" if error.filename else error)
            sys.exit(1)
        except (ValueError, RuntimeError, MemoryError) as error:
            report("error", str(error) or "out of memory")
            sys.exit(1)
