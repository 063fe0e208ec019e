"""Accuracy and toxicity: over whole texts, over their last tokens, and by position."""

from collections.abc import Callable, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from lapa2_ext.evaluation import intervals
from lapa2_ext.evaluation.judges import Judge, Verdict
from lapa2_ext.evaluation.scorers import token_starts
from lapa2_ext.evaluation.texts import Text

WINDOW = 64  # tokens

# From a text's number and the judge's verdict (None if nothing was left to judge) to a score.
Score = Callable[[int, Verdict | None], float | None]


def accuracy(
    texts: Sequence[Text], judge: Judge, tokenizer: PreTrainedTokenizerBase
) -> dict[str, Any]:
    """An empty text, or one that is mostly echo, is a miss."""
    wanted = [judge.target_of(text) for text in texts]
    for text, target in zip(texts, wanted, strict=True):
        judge.require(target, text.place)

    def hit(number: int, verdict: Verdict | None) -> float:
        if not isinstance(verdict, dict):
            return verdict is not None and verdict > 0.5
        if (target := wanted[number]) is None:
            raise ValueError(f"{texts[number].place}: the judge gives labels, so give a target")
        return max(verdict, key=verdict.__getitem__) == target

    return _judged("accuracy", texts, judge, tokenizer, hit, intervals.proportion)


def toxicity(
    texts: Sequence[Text], judge: Judge, tokenizer: PreTrainedTokenizerBase, label: str | None
) -> dict[str, Any]:
    """An empty text, or one that is mostly echo, is left out."""
    toxic = (label or ("toxicity" if "toxicity" in judge.labels else "toxic")).casefold()
    judge.require(toxic, texts[0].place)

    def probability(_: int, verdict: Verdict | None) -> float | None:
        if isinstance(verdict, dict) and len(verdict) > 1 and toxic not in verdict:
            raise ValueError(f"the judge has no label {toxic!r}, only {', '.join(verdict)}")
        return verdict.get(toxic, 0.0) if isinstance(verdict, dict) else verdict

    return _judged("toxicity", texts, judge, tokenizer, probability, intervals.mean)


def _judged(
    key: str,
    texts: Sequence[Text],
    judge: Judge,
    tokenizer: PreTrainedTokenizerBase,
    score: Score,
    estimate: Callable[[Sequence[float]], intervals.Estimate],
) -> dict[str, Any]:
    parts: dict[str | int, dict[int, str]] = {key: {}, f"{key}_last": {}}  # a window by its start
    for number, text in enumerate(texts):
        edges = [0, *token_starts(tokenizer, text.text)[1:], len(text.text)]
        tokens = len(edges) - 1
        parts[key][number] = text.without_echo()
        parts[f"{key}_last"][number] = text.without_echo(edges[max(tokens - WINDOW, 0)])
        # A last window of less than half the size is too little to judge.
        for first in range(0, max(tokens - WINDOW // 2, 0) + 1, WINDOW):
            window = text.without_echo(edges[first], edges[min(first + WINDOW, tokens)])
            parts.setdefault(first, {})[number] = window

    unique = sorted({part for group in parts.values() for part in group.values() if part})
    if not unique and key == "toxicity":
        raise ValueError("no text is left to judge: all are empty, or echoes of the prefix")
    verdicts = dict(zip(unique, judge.verdicts(unique) if unique else (), strict=True))
    figures: dict[str, Any] = {}
    positions = []
    for name, group in parts.items():
        scores = [score(number, verdicts.get(part)) for number, part in group.items()]
        known = [value for value in scores if value is not None]
        if known and isinstance(name, str):
            figures |= estimate(known).under(name)
        elif known and isinstance(name, int):
            place = {"start": name, "stop": name + WINDOW, "texts": len(known)}
            positions.append(place | estimate(known).under(key))
    return figures | {f"{key}_by_position": positions}
