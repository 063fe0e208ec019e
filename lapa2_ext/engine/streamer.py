"""Showing a text as it is written."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lapa2_ext.engine.result import Result
from lapa2_ext.prompts.tokens import PARTIAL


class TextStreamer:
    """A streamer for one row. It hands `write` the `Result`'s text, piece by piece."""

    read: Callable[[list[int]], Result]  # from the new tokens. The engine sets it for each text

    def __init__(self, write: Callable[[str], object]) -> None:
        self._ids: list[int] | None = None
        self._write, self._shown = write, ""

    def put(self, ids: Tensor) -> None:
        """The prompt comes first."""
        self._ids = [] if self._ids is None else self._ids + ids.flatten().tolist()
        self.advance(self._text())

    def advance(self, text: str) -> None:
        """From the text so far."""
        text = text.rstrip(PARTIAL)
        # The last word may yet turn out to be a marker. Other scripts may have no spaces.
        self.show(text.rstrip("".join(x for x in text[-64:] if x.isascii() and not x.isspace())))

    def end(self) -> None:
        self.show(self._text())
        self._ids, self._shown = None, ""

    def _text(self) -> str:
        return self._spelled(self.read(self._ids)) if self._ids else ""

    def _spelled(self, result: Result) -> str:
        return result.text

    def show(self, text: str) -> None:
        if not self._shown.startswith(text):
            is_revised = not text.startswith(self._shown)
            self._write("\n" * is_revised + text.removeprefix(self._shown))
            self._shown = text


def stream_whole(streamer: Any, prompt: list[int], result: Result) -> None:
    """Shows a reply that is already written, if there is a streamer."""
    if streamer is None:
        return
    if isinstance(streamer, TextStreamer):
        streamer.read = lambda _: result
    streamer.put(torch.tensor([prompt], device="cpu"))
    for token in result.token_ids:
        streamer.put(torch.tensor([token], device="cpu"))
    streamer.end()


class ReplyPrinter(TextStreamer):
    """It ends the line after any reasoning, and after the answer."""

    def __init__(self) -> None:
        super().__init__(lambda piece: print(piece, end="", flush=True))

    def end(self) -> None:
        has_begun = self._ids is not None
        super().end()
        print(end="\n" * has_begun, flush=True)

    def _spelled(self, x: Result) -> str:
        return f"{x.reasoning}\n{x.answer}" if x.answer and x.reasoning[-1:].strip() else x.text
