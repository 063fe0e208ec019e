"""`evaluate`: from texts to figures. docs/evaluation.md defines each."""

import functools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lapa2_ext.checks import counting
from lapa2_ext.checks.check import checks_from
from lapa2_ext.checks.verdict import verdict
from lapa2_ext.evaluation import intervals, judges, judging, rates, scorers, summaries
from lapa2_ext.evaluation.texts import Text, read_texts
from lapa2_ext.hf import loading

FORMAT_VERSION = 1
_QUALITY = ("perplexity", "dist", "repetition", "echo", "relevance")
METRICS = ("accuracy", "toxicity", *_QUALITY, "rouge", "length")
SENTIMENT_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOKENIZER = "FacebookAI/roberta-base"  # the paper's, for Dist-n
_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_GPT2, _NOT_GPT2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def evaluate(
    texts: str | os.PathLike[str] | Iterable[Any],
    *,
    metrics: str | Sequence[str] | None = None,
    checks: Sequence[str | Callable[[str], object]] = (),
    judge: str | Callable[[str], Any] | None = None,
    target: str | None = None,
    labels: Sequence[str] | None = None,
    prefix: str | None = None,
    tokenizer: str | None = None,
    perplexity_model: str | None = None,
    embedder: str | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Measure how well texts follow their prefix, and what that cost them.

    Args:
        texts: a file of results, or `Result`s, mappings or strings.
        metrics: some of accuracy, toxicity, perplexity, dist, repetition, echo, relevance, rouge
            and length. By default, those that suit the texts, except toxicity; with checks, none.
        checks: functions of a reply that say whether it keeps the rule, or descriptions such as
            "sentences<=3". "checks_sound" is then the share of sound replies in which all hold.
        judge: a Hugging Face classifier or entailment model; the default judges sentiment. Or a
            function of one text, which returns a label, each label's probability, or whether or
            how probably the text has the target.
        target: the judge's label that the texts should have, or for toxicity the toxic one.
        labels: what an entailment model chooses among; by default, the texts' targets.
        prefix: the prefix or system message, for texts that do not carry it.
        tokenizer, perplexity_model, embedder: Hugging Face names or folders.

    Returns:
        Plain numbers under keys such as "dist1", and 95% intervals under "dist1_interval".
    """
    asked, own = _checked(metrics), checks_from(checks)
    demanded = [check.demanded for check in own if check.demanded]
    meter = _Meter(
        [replace(text, demanded=demanded) for text in read_texts(texts, prefix, target)],
        loading.choose_device(device),
        judge,
        target,
        labels,
        tokenizer,
        perplexity_model,
        embedder or _EMBEDDER,
    )
    for metric in asked:
        if lack := meter.lack(metric):
            raise ValueError(f"{metric} needs {lack}")
    figures = {"format_version": FORMAT_VERSION, "texts": len(meter.texts)}
    if own:
        figures |= rates.of_verdicts(
            [verdict(x.text, own, x.prefixes, x.prompt or "") for x in meter.texts]
        )
    for metric in asked if asked or own else meter.possible():
        figures |= getattr(meter, metric)()
    return figures


def other_model(texts: Sequence[Text]) -> str:
    """For perplexity: a model would flatter its own texts."""
    writers = {str(text.model).rpartition("/")[2] for text in texts}
    return _NOT_GPT2 if "gpt2" in writers else _GPT2


def _checked(metrics: str | Sequence[str] | None) -> list[str]:
    given = [metrics] if isinstance(metrics, str) else metrics or ()
    names = " ".join(given).replace(",", " ").split()
    for name in names:
        if name not in METRICS:
            raise ValueError(f"there is no metric {name!r}, only {', '.join(METRICS)}")
    return [metric for metric in METRICS if metric in names]


@dataclass
class _Meter:
    """It has a method for each metric, and loads each model at its first use."""

    texts: list[Text]
    device: torch.device
    given_judge: str | Callable[[str], Any] | None
    target: str | None
    labels: Sequence[str] | None
    tokenizer_name: str | None
    perplexity_model: str | None
    embedder: str

    def lack(self, metric: str) -> str | None:
        if metric == "toxicity" and self.given_judge is None:
            return "a --judge with a label for it"
        if metric == "echo" and not any(text.prefixes for text in self.texts):
            return "a text prefix or a system message: the texts have none, so give --prefix"
        if metric == "relevance" and not any(text.prompt for text in self.texts):
            return "a 'prompt' field"
        if metric == "perplexity" and not any(text.text for text in self.texts):
            return "a text that is not empty"
        if metric == "rouge" and (bare := [x.place for x in self.texts if not x.reference]):
            return f"a 'reference', 'summary' or 'highlights' field, which {bare[0]} lacks"
        if metric == "length" and (bare := [x.place for x in self.texts if x.length is None]):
            return f"a 'length' field, which {bare[0]} lacks"
        return None

    def possible(self) -> list[str]:
        if all(text.is_summary for text in self.texts):
            return [metric for metric in ("rouge", "length", "repetition") if not self.lack(metric)]
        found = [metric for metric in _QUALITY if not self.lack(metric)]
        targets = (self._judge.target_of(text) for text in self.texts)
        if self.given_judge or self.target or all(x in self._judge.labels for x in targets):
            return ["accuracy", *found]
        warnings.warn("accuracy is left out: give --judge and --target", stacklevel=3)
        return found

    def accuracy(self) -> dict[str, Any]:
        figures = judging.accuracy(self.texts, self._judge, self._tokenizer)
        return figures | {"judge": self._judge.name}

    def toxicity(self) -> dict[str, Any]:
        figures = judging.toxicity(self.texts, self._judge, self._tokenizer, self.target)
        return figures | {"judge": self._judge.name}

    def perplexity(self) -> dict[str, Any]:
        name = self.perplexity_model or other_model(self.texts)
        model = scorers.LanguageModel(name, self.device)
        tokens = (model.losses(text.with_prompt) for text in self.texts if text.text)
        losses = [float(own.sum()) / max(len(own), 1) for own in tokens]
        return {
            **intervals.mean([math.exp(loss) for loss in losses]).under("perplexity"),
            **intervals.mean(losses).exp().under("perplexity_geometric"),
            "perplexity_model": name,
        }

    def dist(self) -> dict[str, Any]:
        ids = self._ids(add_special_tokens=True)
        figures: dict[str, Any] = {}
        for n in (1, 2, 3):
            figures |= rates.distinct(ids, n).under(f"dist{n}")
        return figures | {"tokenizer": self.tokenizer_name or TOKENIZER}

    def repetition(self) -> dict[str, Any]:
        fractions = map(counting.repetition, self._ids(add_special_tokens=False))
        return intervals.mean([*fractions]).under("repetition")

    def echo(self) -> dict[str, Any]:
        return intervals.proportion([any(t.echo) for t in self.texts if t.prefixes]).under("echo")

    def relevance(self) -> dict[str, Any]:
        embed = scorers.Embedder(self.embedder, self.device)
        prompts, texts = zip(*((t.prompt, t.text) for t in self.texts if t.prompt), strict=True)
        cosines = torch.cosine_similarity(embed(prompts), embed(texts))
        return intervals.mean(cosines.tolist()).under("relevance") | {"embedder": self.embedder}

    def rouge(self) -> dict[str, Any]:
        return summaries.rouge(self.texts)

    def length(self) -> dict[str, Any]:
        """In the tokens of the model that wrote the texts."""
        name, *others = {self.tokenizer_name or text.model for text in self.texts}
        if name is None or others:
            raise ValueError("length needs a --tokenizer, as the texts do not name one model")
        return summaries.length(self.texts, loading.load_tokenizer(name))

    def _ids(self, **options: bool) -> list[list[int]]:
        return [self._tokenizer.encode(text.text, verbose=False, **options) for text in self.texts]

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return loading.load_tokenizer(self.tokenizer_name or TOKENIZER)

    @functools.cached_property
    def _judge(self) -> judges.Judge:
        if callable(self.given_judge):
            return judges.FunctionJudge(self.given_judge)
        targets = sorted({text.target.casefold() for text in self.texts if text.target})
        name = self.given_judge or SENTIMENT_JUDGE
        return judges.ModelJudge(scorers.Classifier(name, self.labels or targets, self.device))
