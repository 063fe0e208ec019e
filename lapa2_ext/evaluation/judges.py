"""What decides whether a text has an attribute: a classifier, or a function of the user's."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

from lapa2_ext.evaluation.scorers import Classifier
from lapa2_ext.evaluation.texts import Text

Verdict = dict[str, float] | float  # each label's probability, or the target's alone


class Judge(ABC):
    name: str
    labels: Sequence[str] = ()  # in lower case, if they are known beforehand

    @abstractmethod
    def verdicts(self, texts: Sequence[str]) -> list[Verdict]: ...

    def target_of(self, text: Text) -> str | None:
        """Its own, or else the one label that its prefix mentions, as "Very positive:" does."""
        prefix = " ".join(text.prefixes)
        named = [x for x in self.labels if re.search(rf"\b{re.escape(x)}\b", prefix, re.IGNORECASE)]
        return text.target.casefold() if text.target else named[0] if len(named) == 1 else None

    def require(self, target: str | None, place: str) -> None:
        labels = ", ".join(self.labels)
        if self.labels and target is None:
            raise ValueError(
                f"{place}: accuracy needs the wanted label; give --target, one of {labels}"
            )
        if self.labels and target not in self.labels:
            raise ValueError(
                f"the judge {self.name} has no label {target!r}, only {labels}; "
                "choose another --judge or --target"
            )


class ModelJudge(Judge):
    def __init__(self, classifier: Classifier) -> None:
        self._classifier, self.name, self.labels = classifier, classifier.name, classifier.labels

    def verdicts(self, texts: Sequence[str]) -> list[Verdict]:
        rows = self._classifier.probabilities(texts).tolist()
        return [dict(zip(self.labels, row, strict=True)) for row in rows]


class FunctionJudge(Judge):
    def __init__(self, function: Callable[[str], Any]) -> None:
        self._function = function
        self.name = getattr(function, "__name__", type(function).__name__)

    def verdicts(self, texts: Sequence[str]) -> list[Verdict]:
        return [self._verdict(self._function(text)) for text in texts]

    def _verdict(self, answer: Any) -> Verdict:
        match answer:
            case str():
                return {answer.casefold(): 1.0}
            case [{"label": _, "score": _}, *_]:  # from a pipeline of transformers
                return self._verdict({x["label"]: x["score"] for x in answer})
            case Mapping() if answer:
                return {str(x).casefold(): self._probability(p) for x, p in answer.items()}
        return self._probability(answer)

    def _probability(self, value: Any) -> float:
        if not isinstance(value, SupportsFloat) or not 0 <= float(value) <= 1:
            raise ValueError(
                f"the judge {self.name} returned {value!r}; it must return a label, True or False, "
                "a probability, or a probability for each label"
            )
        return float(value)
