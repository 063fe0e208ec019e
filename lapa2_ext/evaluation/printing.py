"""Tables and users' texts, as they are printed."""

import io
import textwrap

from rich.console import Console
from rich.table import Table

WIDTH = 100


def rendered(table: Table) -> str:
    """Its cells stay text, whatever brackets or colons they hold."""
    text = io.StringIO()
    plain = {"markup": False, "emoji": False, "highlight": False, "force_jupyter": False}
    Console(file=text, width=WIDTH, color_system=None, **plain).print(table)  # type: ignore[arg-type]
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))


def paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(text, WIDTH, initial_indent=indent, subsequent_indent=indent + "  ")


def excerpt(text: str, most: int = 300) -> str:
    """On one line and with no control characters. Of a long text, it is the start and the end,
    since a rule may be about either."""
    text = "".join(
        x for x in " ".join(text.split()) if not ("\0" <= x < " " or "\x7f" <= x <= "\x9f")
    )
    if len(text) <= most:
        return text
    return f"{text[: most // 2].rsplit(' ', 1)[0]} [...] {text[-most // 2 :].split(' ', 1)[-1]}"
