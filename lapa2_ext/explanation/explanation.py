"""What `explain` found, as data and as text."""

import collections
import html
import json
import os
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rich.table import Table

from lapa2_ext.evaluation.printing import WIDTH, excerpt, paragraph, rendered
from lapa2_ext.explanation.prompt_part import PromptPart
from lapa2_ext.explanation.verdicts import RuleVerdict
from lapa2_ext.records.outputs import FIGURES, SavedAs, write_whole

FORMAT_VERSION = 1
SAVED_AS = SavedAs("an explanation", (".html", *FIGURES, ".json"))

_MOST_UNCHECKED = 5  # that get a verdict of their own; those with the largest effect come first
_TERMS = {
    "gain": "A gain multiplies a part's attention values.",
    "bias": "A bias is added to a part's attention logits.",
    "nearer": "Nearer means that the rotary encoding skips the turns between it and the question.",
}


class Decay(NamedTuple):
    """The paper's figure. Its predictions hold for equal logits."""

    lengths: list[int]  # of the text so far, at each token of the reply
    shares: dict[str, list[float]]  # by the curve's name


@dataclass(frozen=True, repr=False)
class Explanation:
    """It prints as a verdict and a table, and shows in a notebook as a page."""

    parts: list[PromptPart]
    tokens: list[str]  # the text of each of the reply's
    reply: str
    plain_reply: str | None  # without steering; None if the reply was given
    logprob: float  # of the reply
    plain_logprob: float  # of the same reply, without steering
    steering: str
    decay: Decay | None  # unless this is a chat under the default
    model: str
    finish_reason: str | None  # None if the reply was given
    plain_finish_reason: str | None
    tries: int  # that `require` took
    verdicts: list[RuleVerdict]
    fault: str | None  # why the reply is not sound

    @property
    def headline(self) -> str:
        return self._on_checks() + f" The reply is not sound: it {self.fault}." * bool(self.fault)

    def _on_checks(self) -> str:
        judged = [x.kept for x in self.verdicts if x.kept is not None]
        if not judged:
            return "No check says whether a rule was kept."
        if len(judged) == 1:
            return "The reply passes its check." if judged[0] else "The reply fails its check."
        if all(judged):
            return f"The reply passes all {len(judged)} checks."
        return f"The reply fails {judged.count(False)} of {len(judged)} checks."

    @property
    def leading_verdicts(self) -> list[RuleVerdict]:
        """Those with a check, and a few others."""
        others = [x for x in self.verdicts if x.check is None]
        others = others if len(others) <= _MOST_UNCHECKED else [x for x in others if x.used]
        return [x for x in self.verdicts if x.check is not None] + others[:_MOST_UNCHECKED]

    @property
    def notes(self) -> list[str]:
        """What a reader must know to trust the verdicts."""
        lines = ["Nothing is steered."] * (self.steering == "none")
        if self.fault:
            lines.append(
                "Too much steering can cause that, so try a lower --boost. Under --require, such a "
                "reply is tried again, and --fallback replaces it if no try is sound."
            )
        if self.finish_reason == "length":
            lines.append(f"The reply hit its limit of {len(self.tokens)} tokens, and is cut off.")
        if self.tries > 1:
            lines.append(
                f"Under require the reply took {self.tries} tries. It is measured here without "
                "the reminder or boost that a later try gets."
            )
        if all(x.check is None for x in self.verdicts):
            lines.append(
                "The numbers show whether the model used a rule, and not whether it kept it. For "
                "that, give a check, such as --check 'words<40' (in Python, checks=)."
            )
        return lines

    @property
    def summary(self) -> str:
        """The steering. What several parts share is said once."""
        if self.steering == "none":
            return f"The reply's log-probability is {self.logprob:z.1f}, with no steering."
        alike = collections.defaultdict(list)
        for part in self.parts:
            alike[part.steering].append(part)
        alike.pop("none", None)
        lines = [f"Steering: {self.steering}."]
        lines += [f"{_named(parts)} {steering}." for steering, parts in alike.items()]
        lines += [text for term, text in _TERMS.items() if any(term in x for x in alike)]
        lines.append(
            f"The reply's log-probability is {self.logprob:z.1f} with the steering, and "
            f"{self.plain_logprob:z.1f} without."
        )
        return " ".join(lines)

    @property
    def replies(self) -> dict[str, str]:
        """By their headings."""
        if self.plain_reply is None or self.steering == "none":
            return {"The reply": self.reply}
        return {"Without steering": self.plain_reply, "With steering": self.reply}

    def __repr__(self) -> str:
        table = Table("role", "part", box=None, padding=(0, 1))
        for name in ("largest\neffect", "total\neffect", "share\nwithout", "share\nwith"):
            table.add_column(name, justify="right", no_wrap=True)
        for x in self.parts:
            effects = f"{max(x.effects):+z.1f}", f"{x.effect:+z.1f}"
            shares = f"{x.plain_share:.1%}", f"{x.share:.1%}"
            table.add_row(excerpt(x.role), excerpt(x.text, 150), *effects, *shares)
        legend = (
            "An effect is by how much a token's log-probability falls when the part is hidden: the "
            "largest on any token, and the total over the reply. A share is of the attention, "
            "without steering and with it."
        )
        about = [f"{name}: {excerpt(x, 600)}" for name, x in self.replies.items()]
        about.append(f"Model: {excerpt(self.model)}")
        blocks = ["\n".join(map(paragraph, x)) for x in (about, [self.headline, *self.notes])]
        blocks += map(_printed, self.leading_verdicts)
        return "\n\n".join([*blocks, rendered(table), paragraph(legend), paragraph(self.summary)])

    def _repr_html_(self) -> str:
        """In a frame, which keeps the page's style and script from the notebook's."""
        return (
            f'<iframe sandbox="allow-scripts" style="width: 100%; height: 720px; border: 0" '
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
        data["verdicts"] = [*map(vars, self.verdicts)]
        return json.dumps({"format_version": FORMAT_VERSION, **data}, ensure_ascii=False) + "\n"


def _named(parts: list[PromptPart]) -> str:
    if len(parts) == 1:
        return f"\u201c{excerpt(parts[0].text, 60)}\u201d gets"
    return f"The {len(parts)} {' and '.join(dict.fromkeys(x.role for x in parts))} parts get"


def _printed(verdict: RuleVerdict) -> str:
    title = f"{verdict.outcome}: {excerpt(verdict.rule or verdict.check or '', 200)}"
    lines = f"{verdict.finding} {verdict.evidence}", verdict.advice
    body = (textwrap.indent(textwrap.fill(excerpt(x, 900), WIDTH - 2), "  ") for x in lines if x)
    return "\n".join([paragraph(title), *body])
