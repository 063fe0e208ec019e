"""The entry point: its subcommands, and errors and warnings as single lines."""

import sys
import warnings

import typer

from lapa2_ext.cli import serve
from lapa2_ext.cli import xl as xl_commands
from lapa2_ext.cli.calibrate import calibrate
from lapa2_ext.cli.chat import chat
from lapa2_ext.cli.common import report
from lapa2_ext.cli.compare import compare
from lapa2_ext.cli.doctor import doctor
from lapa2_ext.cli.evaluate import evaluate
from lapa2_ext.cli.generate import generate
from lapa2_ext.cli.summarize import summarize
from lapa2_ext.cli.train.cocon import cocon
from lapa2_ext.cli.train.prefix import prefix
from lapa2_ext.cli.train.summarizer import summarizer
from lapa2_ext.cli.train.xl import xl

app = typer.Typer(
    help="Keep a prefix or system prompt in control of a long generation (LaPA²).",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
train = typer.Typer(help="Train on your own data.", no_args_is_help=True, rich_markup_mode=None)
train.command()(prefix)
train.command()(summarizer)
train.command()(cocon)
train.command()(xl)
xl_app = typer.Typer(help="Use a Transformer-XL.", no_args_is_help=True, rich_markup_mode=None)
xl_app.command()(xl_commands.score)
xl_app.command()(xl_commands.generate)
app.command()(generate)
app.command()(chat)
app.command(context_settings=serve.SETTINGS)(serve.serve)
app.command()(summarize)
app.command()(evaluate)
app.command()(compare)
app.command()(calibrate)
app.add_typer(train, name="train")
app.add_typer(xl_app, name="xl")
app.command()(doctor)


def main() -> None:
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
