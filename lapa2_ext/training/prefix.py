"""Learning one soft prefix for each label, with the model frozen.

With n_y the mean token loss of a text under label y's prefix, prefix-tuning (Li and Liang 2021)
minimises n_y, and the contrastive loss (Qian et al. 2022) is

    0.8 n_y + 0.2 (n_y + ln sum over labels l of exp(-n_l))

A prefix starts as the keys and values of its label's name, and an MLP learns what to add to them.
"""

import itertools
import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from lapa2_ext.control.soft import SoftPrefix
from lapa2_ext.hf import models, origins, patches, soft, support
from lapa2_ext.hf.prefix_files import save_prefixes
from lapa2_ext.training.checkpoint import digest
from lapa2_ext.training.loop import Settings
from lapa2_ext.training.passages import Example, telling_passages
from lapa2_ext.training.run import TrainingRun

_WIDTH = 512
_DISCRIMINATIVE_WEIGHT = 0.2


class PrefixLearner(nn.Module):
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        labels: Sequence[str],
        slots: int,
        contrastive: bool,
    ) -> None:
        super().__init__()
        support.require_decoder(model)
        if reason := support.unsupported_reason(model):
            raise ValueError(f"this model cannot take a soft prefix, because {reason}")
        model.requires_grad_(False)
        self._model = lambda: model  # not a submodule, which would be saved and synchronised
        self._labels, self._contrastive = labels, contrastive
        start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        self._start_tokens = len(start)

        caches = []
        for label in labels:
            name = itertools.cycle(tokenizer.encode(f" {label}", add_special_tokens=False))
            keys, values = soft.keys_and_values(model, [*start, *itertools.islice(name, slots)])
            caches.append(keys + values)
        # Every layer's keys and then every layer's values, each [labels, kv_heads, tokens, size].
        self._initial = [torch.stack(parts).float() for parts in zip(*caches, strict=True)]
        self._widths = [part.shape[1] * part.shape[3] for part in self._initial]

        self.seeds = nn.Parameter(torch.randn(len(labels), slots, _WIDTH))
        last = nn.Linear(_WIDTH, sum(self._widths), bias=False)
        nn.init.zeros_(last.weight)
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), last)
        self.to(model.device)

    def forward(self, examples: Sequence[Example]) -> Tensor:
        labels = torch.tensor([example.label for example in examples], device=self.seeds.device)
        texts = [torch.tensor(example.ids, device=labels.device) for example in examples]
        if not self._contrastive:
            return self._token_losses(texts, labels)
        count = len(self._labels)
        every = torch.arange(count, device=labels.device).repeat_interleave(len(texts))
        losses = self._token_losses(texts * count, every).view(count, -1).T
        own = losses.gather(1, labels[:, None])[:, 0]
        return own.lerp(cross_entropy(-losses, labels, reduction="none"), _DISCRIMINATIVE_WEIGHT)

    @torch.no_grad()
    def prefixes(self) -> list[SoftPrefix]:
        origin, results = origins.origin_of(self._model()), []
        for index, label in enumerate(self._labels):
            keys, values = (
                tuple(layer[index, :, self._start_tokens :] for layer in half)
                for half in self._keys_and_values()
            )
            results.append(SoftPrefix(label, origin, self._contrastive, keys, values))
        return results

    def _keys_and_values(self) -> tuple[list[Tensor], list[Tensor]]:
        """With the start token's, which stay as they are."""
        changes = nn.functional.pad(self.mlp(self.seeds), (0, 0, self._start_tokens, 0))
        parts = [
            initial + change.unflatten(2, (initial.shape[1], -1)).transpose(1, 2).to(initial)
            for initial, change in zip(self._initial, changes.split(self._widths, 2), strict=True)
        ]
        return parts[: len(parts) // 2], parts[len(parts) // 2 :]

    def _token_losses(self, texts: list[Tensor], labels: Tensor) -> Tensor:
        """Each text's mean, under the prefix of the label given for it."""
        model, cache = self._model(), DynamicCache()
        for layer, parts in enumerate(zip(*self._keys_and_values(), strict=True)):
            cache.update(*(part[labels].to(model.dtype) for part in parts), layer)
        # The padding is on the right, where causality hides it.
        padded = nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-100)
        with patches.our_attention(model):
            logits = model(
                padded[:, :-1].clamp(min=0), use_cache=True, **{models.CACHE: cache}
            ).logits
        targets = padded[:, 1:]
        losses = cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        return losses.view_as(targets).sum(dim=1) / (targets >= 0).sum(dim=1)


def train(
    run: TrainingRun,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    pairs: Sequence[tuple[str, str]],
    settings: Settings,
    slots: int,
    contrastive: bool,
    max_tokens: int,
) -> None:
    """`pairs` are texts with their labels."""
    labels = sorted({label for _, label in pairs})
    if 1 + slots + max_tokens > (window := models.context_length(model) or math.inf):
        raise ValueError(f"--slots and --max-tokens exceed the model's window of {window}")

    encoded = tokenizer([text for text, _ in pairs], add_special_tokens=False, verbose=False)
    support.require_known(model, (token for ids in encoded.input_ids for token in ids))
    examples = [
        Example(ids, labels.index(label))
        for ids, (_, label) in zip(encoded.input_ids, pairs, strict=True)
        if len(ids) > 1
    ]
    if missing := set(labels) - {labels[example.label] for example in examples}:
        raise ValueError(f"the label {min(missing)!r} has no text of two tokens or more")
    if short := len(pairs) - len(examples):
        warnings.warn(f"{short} texts of fewer than two tokens are left out", stacklevel=1)
    examples = telling_passages(examples, tokenizer, max_tokens)

    torch.manual_seed(settings.seed)
    learner = PrefixLearner(model, tokenizer, labels, slots, contrastive)
    choices = {"slots": slots, "contrastive": contrastive, "max_tokens": max_tokens}
    sources = {"data": digest(pairs), "model": digest(origins.origin_of(model).weights)}
    run.train(learner, examples, settings, choices | sources)
    note = f", with the labels {', '.join(labels)}"
    run.finish(lambda path: save_prefixes(path, learner.prefixes()), note)
