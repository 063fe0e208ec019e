"""The loss of a text, segment by segment: for training, and in bits per byte."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from lapa2_ext.engine.memory import require_memory
from lapa2_ext.hf.loading import choose_device
from lapa2_ext.related.transformer_xl.model import START, Shape, TransformerXL, trimmed
from lapa2_ext.training.checkpoint import digest
from lapa2_ext.training.loop import Settings
from lapa2_ext.training.run import TrainingRun


def losses(model: TransformerXL, texts: Sequence[bytes], mem_len: int) -> Iterator[Tensor]:
    """In nats, [texts, segment], for all bytes but the first. The texts are equally long."""
    memory, size, device = None, model.shape.segment, model.embedding.weight.device
    for first in range(0, len(texts[0]) - 1, size):
        ids = torch.tensor([[*text[first : first + size + 1]] for text in texts], device=device)
        logits, memory = model(ids[:, :-1], memory)
        memory = trimmed(memory, mem_len)
        each = nn.functional.cross_entropy(
            logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none"
        )
        yield each.view(len(texts), -1)


@torch.inference_mode()
def bits_per_byte(model: TransformerXL, text: bytes, mem_len: int) -> float:
    nats = sum(float(part.sum()) for part in losses(model, [START + text], mem_len))
    return nats / len(text) / math.log(2)


class ByteLearner(nn.Module):
    """An example is a run of segments whose memory starts empty, so no state outlives a step."""

    def __init__(self, model: TransformerXL, mem_len: int) -> None:
        super().__init__()
        self.model, self._mem_len = model, mem_len

    def examples(self, text: bytes) -> list[bytes]:
        """Each is long enough for two of its segments to have a full memory."""
        segment = self.model.shape.segment
        length = min((2 + math.ceil(self._mem_len / segment)) * segment, len(text))
        text = START + text
        return [text[i : i + length + 1] for i in range(0, len(text) - length, length)]

    def forward(self, examples: Sequence[bytes]) -> Tensor:
        """In bits per byte."""
        return torch.cat([*losses(self.model, examples, self._mem_len)], 1).mean(1) / math.log(2)


def train(run: TrainingRun, shape: Shape, text: str, settings: Settings, mem_len: int) -> None:
    if (device := choose_device(run.device)).type == "cpu":
        size = shape.training_bytes(settings.batch_size, mem_len, len(text))
        require_memory(size, "training with these --layers, --width, --segment and --batch-size")
    torch.manual_seed(settings.seed)
    learner = ByteLearner(TransformerXL(shape).to(device), mem_len)
    description = vars(shape) | {"mem_len": mem_len, "data": digest(text)}
    run.train(learner, learner.examples(text.encode()), settings, description)
    run.finish(lambda path: learner.model.save(path, **vars(settings), mem_len=mem_len))
