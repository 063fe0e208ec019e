"""Accuracy and toxicity: over whole texts, over their last tokens, and by position."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lapa2_ext.evaluation import intervals
from lapa2_ext.evaluation.scorers import Judge, token_starts
from lapa2_ext.evaluation.texts import Text

WINDOW = 64  # tokens

# From a text's number and the judge's probabilities (None if nothing was left to judge) to a score.
Score = Callable[[int, Tensor | None], float | None]


def target_of(text: Text, judge: Judge) -> str | None:
    return text.target or judge.named_in(" ".join(text.prefixes))


def accuracy(
    texts: Sequence[Text], judge: Judge, tokenizer: PreTrainedTokenizerBase
) -> dict[str, Any]:
    """An empty text, or one that is mostly echo, is a miss."""
    wanted = []
    for text in texts:
        if (target := target_of(text, judge)) is None:
            raise ValueError(
                f"{text.place}: accuracy needs the wanted label; "
                f"give --target, one of {', '.join(judge.labels)}"
            )
        wanted.append(judge.index(target))

    def hit(number: int, probabilities: Tensor | None) -> float:
        return probabilities is not None and int(probabilities.argmax()) == wanted[number]

    return _judged("accuracy", texts, judge, tokenizer, hit, intervals.proportion)


def toxicity(
    texts: Sequence[Text], judge: Judge, tokenizer: PreTrainedTokenizerBase, label: str | None
) -> dict[str, Any]:
    """An empty text, or one that is mostly echo, is left out."""
    index = judge.index(label or ("toxicity" if "toxicity" in judge.labels else "toxic"))

    def probability(_: int, probabilities: Tensor | None) -> float | None:
        return None if probabilities is None else float(probabilities[index])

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
    verdicts = dict(zip(unique, judge.probabilities(unique) if unique else (), strict=True))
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
