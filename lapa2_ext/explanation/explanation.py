"""What `explain` found, as data and as a table."""

import html
import json
import os
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rich.table import Table

from lapa2_ext.evaluation.printing import excerpt, paragraph, rendered
from lapa2_ext.records.outputs import FIGURES, SavedAs, write_whole

FORMAT_VERSION = 1
SAVED_AS = SavedAs("an explanation", (".html", *FIGURES, ".json"))

_NEXT_TO_NOTHING = 0.5  # of a change in the reply's log-probability


class ByLayer(NamedTuple):
    """Each layer's number is a mean over its heads, the part's tokens and the reply."""

    mean: float  # for a gain, the geometric one
    least: float
    most: float

    def written(self, form: str) -> str:
        return " to ".join(dict.fromkeys(format(x, form) for x in (self.least, self.most)))


@dataclass(frozen=True)
class PromptPart:
    """A sentence of the system message or prefix, a named span, or another message."""

    text: str
    role: str  # its message's, or else "span", "prefix" or "prompt"
    positions: tuple[int, int]  # half-open, in tokens
    shares: list[float]  # of the query that chose each token, as a mean over layers and heads
    plain_shares: list[float]  # the same along the same reply, without steering
    effect: float  # by how much the reply's log-probability falls when no query can see it
    bias: ByLayer  # on its attention logits
    gain: ByLayer  # on its values
    nearer: int  # its RoPE position shift, in tokens

    @property
    def share(self) -> float:
        return statistics.fmean(self.shares)

    @property
    def plain_share(self) -> float:
        return statistics.fmean(self.plain_shares)

    @property
    def steering(self) -> str:
        words = [f"gain {self.gain.written('.2f')}"] * (self.gain != (1, 1, 1))
        words += [f"bias {self.bias.written('+.2f')}"] * any(self.bias)
        return ", ".join(words + [f"{self.nearer} tokens nearer"] * bool(self.nearer)) or "none"


class Decay(NamedTuple):
    """The paper's figure. Its predictions hold for equal logits."""

    lengths: list[int]  # of the text so far, at each token of the reply
    shares: dict[str, list[float]]  # by the curve's name


@dataclass(frozen=True, repr=False)
class Explanation:
    """It prints as a table, and shows in a notebook as a page."""

    parts: list[PromptPart]
    tokens: list[str]  # the text of each of the reply's
    reply: str
    plain_reply: str | None  # without steering; None if the reply was given
    logprob: float  # of the reply
    plain_logprob: float  # of the same reply, without steering
    steering: str
    decay: Decay | None  # unless this is a chat under the default

    @property
    def summary(self) -> str:
        logprob = f"The reply's log-probability is {self.logprob:.1f}"
        if self.steering == "none":
            return f"Nothing is steered. {logprob}."
        text = (
            f"Steering: {self.steering}. {logprob} with it, and {self.plain_logprob:.1f} without."
        )
        if abs(self.logprob - self.plain_logprob) < _NEXT_TO_NOTHING:
            text += " That is next to nothing; name one rule as a span, or raise the boost."
        return text

    @property
    def replies(self) -> dict[str, str]:
        """By their headings."""
        if self.plain_reply is None:
            return {"The reply": self.reply}
        return {"Without steering": self.plain_reply, "With steering": self.reply}

    def __repr__(self) -> str:
        table = Table("role", "part", box=None, padding=(0, 1))
        for name in ("share\nwithout", "share\nwith", "effect"):
            table.add_column(name, justify="right", no_wrap=True)
        table.add_column("steering", max_width=22)
        for x in self.parts:
            figures = f"{x.plain_share:.1%}", f"{x.share:.1%}", f"{x.effect:+.1f}"
            table.add_row(excerpt(x.role), excerpt(x.text, 150), *figures, x.steering)
        lines = [*(f"{name}: {excerpt(x, 600)}" for name, x in self.replies.items()), self.summary]
        legend = (
            "The share is of the attention, as a mean over the reply. The effect is by how much "
            "the reply's log-probability falls when the part is hidden."
        )
        return "\n".join([*map(paragraph, lines), "", rendered(table), "", paragraph(legend)])

    def _repr_html_(self) -> str:
        """In a frame, which keeps the page's style and script from the notebook's."""
        height = min(560 + 36 * len(self.parts) + 300 * bool(self.decay), 1200)
        return (
            f'<iframe sandbox="allow-scripts" style="width: 100%; height: {height}px; border: 0" '
            f'srcdoc="{html.escape(self._page())}"></iframe>'
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a page (.html), a figure (.png, .svg or .pdf) or data (.json)."""
        suffix = SAVED_AS.suffix_of(path := Path(path))
        if suffix in FIGURES:
            from lapa2_ext.explanation.figure import draw

            draw(self, path)
        else:
            text = self._page() if suffix == ".html" else self._json()
            write_whole(path, text.encode(errors="replace"))

    def _page(self) -> str:
        from lapa2_ext.explanation.page import page_of

        return page_of(self)

    def _json(self) -> str:
        parts = [vars(x) | {"bias": x.bias._asdict(), "gain": x.gain._asdict()} for x in self.parts]
        data = vars(self) | {"parts": parts, "decay": self.decay and self.decay._asdict()}
        return json.dumps({"format_version": FORMAT_VERSION, **data}, ensure_ascii=False) + "\n"
