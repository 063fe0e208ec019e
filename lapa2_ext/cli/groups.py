"""Groups of commands whose `--help` cuts no description short."""

import inspect
from collections.abc import Callable
from typing import Any

import typer


def group(summary: str, *functions: Callable[..., None], **options: Any) -> typer.Typer:
    app = typer.Typer(
        help=summary, short_help=summary, no_args_is_help=True, rich_markup_mode=None, **options
    )
    for function in functions:
        add(app, function)
    return app


def add(app: typer.Typer, function: Callable[..., None], **options: Any) -> None:
    """The list of commands shows all of the docstring's first paragraph."""
    summary = (inspect.getdoc(function) or "").partition("\n\n")[0]
    app.command(short_help=summary, **options)(function)
