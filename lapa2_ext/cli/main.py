"""The entry point: its subcommands, and errors and warnings as single lines."""

import sys
import warnings

from lapa2_ext.cli import serve
from lapa2_ext.cli import xl as xl_commands
from lapa2_ext.cli.calibrate import calibrate
from lapa2_ext.cli.chat import chat
from lapa2_ext.cli.common import report
from lapa2_ext.cli.compare import compare
from lapa2_ext.cli.doctor import doctor
from lapa2_ext.cli.evaluate import evaluate
from lapa2_ext.cli.generate import generate
from lapa2_ext.cli.groups import add, group
from lapa2_ext.cli.summarize import summarize
from lapa2_ext.cli.train_cocon import cocon
from lapa2_ext.cli.train_prefix import prefix
from lapa2_ext.cli.train_summarizer import summarizer
from lapa2_ext.cli.train_xl import xl

app = group(
    "Keep a prefix or system prompt in control of a long generation (LaPA²).",
    *(generate, chat, compare, evaluate, calibrate, summarize, doctor),
    add_completion=False,
    pretty_exceptions_enable=False,
)
add(app, serve.serve, context_settings=serve.SETTINGS)
app.add_typer(group("Train on your own data.", prefix, summarizer, cocon, xl), name="train")
app.add_typer(group("Use a Transformer-XL.", xl_commands.score, xl_commands.generate), name="xl")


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
