"""What `--help` shows, where typer's own choice is hard to read."""

import inspect
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand

_VALUES = {"int": "N", "integer": "N", "float": "X", "str": "TEXT", "text": "TEXT", "path": "PATH"}


class _Command(TyperCommand):
    """It names an option's value as the docs do, and not by its Python type."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for option in self.params:
            if option.param_type_name == "option" and not option.metavar:
                option.metavar = _VALUES.get(option.type.name.removesuffix(" range"))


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
    app.command(cls=_Command, short_help=summary, **options)(function)
