"""Writing without end, in constant memory."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lapa2_ext.control.schedules import open_bias
from lapa2_ext.engine.sampling import RandomStream, draw
from lapa2_ext.related.transformer_xl.model import START, Memory, TransformerXL, trimmed


class Reader:
    """The model's state in a text. `prefix` stays in the memory, before its last `mem_len` bytes.

    The prefix's bias is LaPA²'s, with the keys in view as the length: only they dilute it.
    """

    def __init__(
        self, model: TransformerXL, prefix: bytes, prompt: bytes, mem_len: int, alpha: float
    ) -> None:
        self._model, self._mem_len, self._alpha = model, mem_len, alpha
        self._pinned = len(START + prefix) if prefix else 0
        self._memory: Memory | None = None
        self.logits: Tensor  # of the next byte, [1, 256]
        given, size = START + prefix + prompt, model.shape.segment
        for first in range(0, len(given), size):
            self._read(given[first : first + size], bias=0)

    @classmethod
    def of(
        cls, model: TransformerXL, prefix: str, prompt: str, mem_len: int, alpha: float
    ) -> "Reader":
        """A space parts the texts, unless one has it."""
        touching = prefix and prompt and not (prefix[-1].isspace() or prompt[0].isspace())
        given = (
            x.encode(errors="surrogateescape") for x in (prefix, " " * bool(touching) + prompt)
        )
        return cls(model, next(given), next(given), mem_len, alpha)

    def feed(self, byte: int) -> None:
        assert self._memory is not None
        keys, size = torch.tensor([self._memory[0].shape[1] + 1, max(self._pinned, 1)])
        self._read(bytes([byte]), float(open_bias(keys, size, self._alpha)))

    @torch.inference_mode()
    def _read(self, text: bytes, bias: float) -> None:
        ids = torch.tensor([[*text]], device=self._model.embedding.weight.device)
        logits, memory = self._model(ids, self._memory, self._pinned, bias)
        self.logits, self._memory = logits[:, -1], trimmed(memory, self._mem_len, self._pinned)


def write(reader: Reader, temperature: float | None, seed: int) -> Iterator[int]:
    """With no temperature, the likeliest bytes."""
    streams = [RandomStream([seed])]
    while True:
        if not math.isfinite(best := float(reader.logits.max())):
            raise RuntimeError("the next byte's scores are not finite; lower the alpha")
        scores = reader.logits - best
        byte = int(draw(scores / temperature, streams)[0] if temperature else scores.argmax())
        yield byte
        reader.feed(byte)
