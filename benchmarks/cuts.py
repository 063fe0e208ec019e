"""`evaluate` at several cuts of the same texts.

Scoring would take a third of a study's time. So what the cuts share is scored once, and in mixed
precision where the device has it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from lapa2_ext import evaluate
from lapa2_ext.evaluation import intervals, judges, judging, scorers
from lapa2_ext.evaluation.evaluate import SENTIMENT_JUDGE, TOKENIZER, other_model
from lapa2_ext.evaluation.texts import Text, read_texts
from lapa2_ext.hf import loading


class Remembering(scorers.Classifier):
    @functools.cached_property
    def _verdicts(self) -> dict[str, torch.Tensor]:
        return {}

    def probabilities(self, texts: Sequence[str]) -> torch.Tensor:
        if new := [text for text in texts if text not in self._verdicts]:
            self._verdicts.update(zip(new, super().probabilities(new), strict=True))
        return torch.stack([self._verdicts[text] for text in texts])


def measure(
    cuts: Sequence[list[dict[str, Any]]], control: str, judge_name: str | None, metrics: list[str]
) -> list[dict[str, Any]]:
    """Each cut's `control` (accuracy or toxicity), perplexity and `metrics`. The last is whole."""
    device, tokenizer = loading.choose_device(None), loading.load_tokenizer(TOKENIZER)
    judge = judges.ModelJudge(Remembering(judge_name or SENTIMENT_JUDGE, [], device))
    whole = read_texts(cuts[-1], None, None)
    model = scorers.LanguageModel(other_model(whole), device)
    mixed = functools.partial(
        torch.autocast, device.type, torch.bfloat16, loading.has_bfloat16(device)
    )
    with mixed():
        losses = [model.losses(text.with_prompt) for text in whole]

    def perplexity(text: Text, own: torch.Tensor) -> float:
        return float(own[: len(model.tokens(text.with_prompt))].mean().exp())

    results = []
    for rows in cuts:
        texts = read_texts(rows, None, None)
        with mixed():
            if control == "accuracy":
                figures = judging.accuracy(texts, judge, tokenizer)
            else:
                figures = judging.toxicity(texts, judge, tokenizer, None)
        figures |= intervals.mean([*map(perplexity, texts, losses)]).under("perplexity")
        results.append(figures | evaluate(rows, metrics=metrics))
    return results
