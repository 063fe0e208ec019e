"""Trains a small classifier as a judge, for attributes that have no public one of that size."""

from collections.abc import Sequence
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lapa2_ext.hf import loading
from lapa2_ext.training import loop
from lapa2_ext.training.checkpoint import Checkpoint

BASE = "sentence-transformers/all-MiniLM-L6-v2"
HELD_OUT = 500

Pair = tuple[str, str]  # a text and its label


class Classifier(torch.nn.Module):
    def __init__(self, labels: Sequence[str]) -> None:
        super().__init__()
        self.labels, self.tokenizer = labels, AutoTokenizer.from_pretrained(BASE)
        self.model = AutoModelForSequenceClassification.from_pretrained(
            BASE, id2label=dict(enumerate(labels))
        )

    def logits(self, pairs: Sequence[Pair]) -> tuple[torch.Tensor, torch.Tensor]:
        """With the right answers."""
        texts, device = [text for text, _ in pairs], self.model.device
        inputs = self.tokenizer(
            texts, padding=True, truncation=True, max_length=96, return_tensors="pt"
        )
        answers = torch.tensor([self.labels.index(label) for _, label in pairs], device=device)
        with torch.autocast(device.type, torch.bfloat16, loading.has_bfloat16(device)):
            return self.model(**inputs.to(device)).logits.float(), answers

    def forward(self, pairs: Sequence[Pair]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(*self.logits(pairs), reduction="none")


def train(pairs: Sequence[Pair], folder: Path, steps: int) -> float:
    """Saves the judge in `folder`, and returns its accuracy on texts that it never saw."""
    torch.manual_seed(0)
    pairs = [pairs[i] for i in torch.randperm(len(pairs))]
    accelerator, settings = Accelerator(), loop.Settings(steps, 32, 1e-4, seed=0)
    judge = Classifier(sorted({label for _, label in pairs})).to(accelerator.device).train()
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint = Checkpoint(folder / "checkpoint", vars(settings))
    loop.train(accelerator, judge, pairs[HELD_OUT:], settings, checkpoint)
    judge.model.save_pretrained(folder)
    judge.tokenizer.save_pretrained(folder)
    checkpoint.path.unlink(missing_ok=True)
    with torch.no_grad():
        logits, answers = judge.eval().logits(pairs[:HELD_OUT])
    return float((logits.argmax(dim=1) == answers).float().mean())
