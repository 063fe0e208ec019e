"""The models that score texts. A text beyond a model's window is read in pieces, never cut."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerBase,
)

from lapa2_ext.hf import loading, models, support

_BATCH = 16
_SPARE_TOKENS = 16  # for special tokens, and for a piece's edges, which may tokenize differently


class _Encoder:
    def __init__(self, name: str, kind: Any, device: torch.device) -> None:
        self.name = name
        self._model, self._tokenizer = loading.load(name, device, "float32", kind)
        self._window = min(
            self._tokenizer.model_max_length, models.context_length(self._model) or 512
        )
        self._tokenizer.padding_side = "right"

    def _read(
        self, texts: Sequence[str], head: Callable[[Any, Tensor], Tensor], pair: str | None = None
    ) -> Tensor:
        """For each text, the mean of `head(output, mask)` over its pieces, weighted by length."""
        room = self._window - _SPARE_TOKENS - len(self._tokenizer.tokenize(pair or ""))
        pieces = [(i, piece) for i, text in enumerate(texts) for piece in self._pieces(text, room)]
        pieces.sort(key=lambda item: len(item[1]))  # less padding
        step, results = _BATCH if self._tokenizer.pad_token else 1, []
        for first in range(0, len(pieces), step):
            batch = [piece for _, piece in pieces[first : first + step]]
            pairs = None if pair is None else [pair] * len(batch)
            inputs = self._tokenizer(batch, pairs, padding=step > 1, return_tensors="pt")
            support.require_known(self._model, [int(inputs.input_ids.max())])
            inputs = inputs.to(self._model.device)
            with torch.no_grad():
                results.append(head(self._model(**inputs), inputs.attention_mask).float().cpu())
        owners, values = torch.tensor([i for i, _ in pieces]), torch.cat(results)
        weights = torch.tensor([len(p) / len(texts[i]) if p else 1.0 for i, p in pieces])
        totals = values.new_zeros(len(texts), values.shape[1])
        return totals.index_add(0, owners, values * weights[:, None])

    def _pieces(self, text: str, room: int) -> list[str]:
        starts = token_starts(self._tokenizer, text)
        count = math.ceil(len(starts) / room)
        edges = [0, *(starts[len(starts) * i // count] for i in range(1, count)), len(text)]
        return [text[start:stop] for start, stop in itertools.pairwise(edges)]


def token_starts(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return [start for start, _ in found.offset_mapping]


class Classifier(_Encoder):
    """A classifier, or an entailment model, which chooses among the `candidates`."""

    def __init__(self, name: str, candidates: Sequence[str], device: torch.device) -> None:
        super().__init__(name, AutoModelForSequenceClassification, device)
        names = self._model.config.id2label
        self.labels = [str(names[index]).casefold() for index in range(len(names))]
        self._entailment = next(
            (i for i, x in enumerate(self.labels) if x.startswith("entail")), None
        )
        if self._entailment is not None:
            self.labels = [label.casefold() for label in candidates]
            if len(self.labels) < 2:
                raise ValueError(f"the zero-shot judge {name} needs two labels or more in --labels")

    def probabilities(self, texts: Sequence[str]) -> Tensor:
        """[texts, labels]"""
        if self._entailment is not None:
            logits = [
                self._read(texts, lambda out, _: out.logits, f"This example is {label}.")
                for label in self.labels
            ]
            return torch.stack(logits, dim=1)[..., self._entailment].softmax(dim=1)
        several = self._model.config.problem_type == "multi_label_classification"
        if several or len(self.labels) == 1:
            return self._read(texts, lambda out, _: out.logits.sigmoid())
        return self._read(texts, lambda out, _: out.logits.softmax(dim=1))


class Embedder(_Encoder):
    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(name, AutoModel, device)

    def __call__(self, texts: Sequence[str]) -> Tensor:
        def pool(out: Any, mask: Tensor) -> Tensor:
            states: Tensor = out.last_hidden_state
            return (states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)

        return self._read(texts, pool)


class LanguageModel:
    def __init__(self, name: str, device: torch.device) -> None:
        self._model, self._tokenizer = loading.load(name, device, "float32")
        # The logits of a window must fit in memory.
        self._window = min(models.context_length(self._model) or 1024, 2048)
        start = self._tokenizer.bos_token_id
        self._start = self._tokenizer.eos_token_id if start is None else start

    def tokens(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    @torch.no_grad()
    def losses(self, text: str) -> Tensor:
        """Each token's loss after one start token. Past the window, the window moves by halves."""
        ids = torch.tensor([self._start, *self.tokens(text)], device=self._model.device)
        support.require_known(self._model, [int(ids.max())])
        losses, done = torch.zeros(len(ids)), 1
        while done < len(ids):
            first = max(done - self._window // 2, 0)
            part = ids[first : first + self._window]
            logits = self._model(part[None, :-1], use_cache=False).logits[0, done - first - 1 :]
            losses[done : first + len(part)] = torch.nn.functional.cross_entropy(
                logits, part[done - first :], reduction="none"
            )
            done = first + len(part)
        return losses[1:]
