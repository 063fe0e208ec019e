"""Printing a text as it is written."""

from collections.abc import Callable

from torch import Tensor

from lapa2_ext.engine.result import Result
from lapa2_ext.prompts.tokens import PARTIAL


class ReplyPrinter:
    """A streamer for one row. It prints what the `Result` will hold, with a line break between any
    reasoning and the answer."""

    read: Callable[[list[int]], Result]  # from the new tokens. The engine sets it for each text

    def __init__(self) -> None:
        self._ids: list[int] | None = None
        self._printed = ""

    def put(self, ids: Tensor) -> None:
        """The prompt comes first."""
        self._ids = [] if self._ids is None else self._ids + ids.flatten().tolist()
        text = self._text().rstrip(PARTIAL)
        # The last word may yet turn out to be a marker. Other scripts may have no spaces.
        self._print(text.rstrip("".join(x for x in text[-64:] if x.isascii() and not x.isspace())))

    def end(self) -> None:
        self._print(self._text() + "\n")
        self._ids, self._printed = None, ""

    def _text(self) -> str:
        if not self._ids:
            return ""
        x = self.read(self._ids)
        return f"{x.reasoning}\n{x.answer}" if x.answer and x.reasoning[-1:].strip() else x.text

    def _print(self, text: str) -> None:
        if not self._printed.startswith(text):
            is_revised = not text.startswith(self._printed)
            print("\n" * is_revised + text.removeprefix(self._printed), end="", flush=True)
            self._printed = text
