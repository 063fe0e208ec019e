"""The block, and its file. docs/cocon.md has the format."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lapa2_ext.control.soft import Origin
from lapa2_ext.records.tensors import Format, fill, interpreting

_FORMAT = Format("lapa2 CoCon block", version=1)
_WIDEST_HEAD = 256  # of the kernels
# Shares of the mean variance. They keep an inverse from blowing up what it has hardly seen.
_STATE_RIDGE, _TOKEN_RIDGE, _FIT_RIDGE = 0.1, 0.01, 0.02
_SHARPNESS, _TEXT_LEAD, _STRENGTH = 1.1, 1.2, 2.0  # of the copier that training starts from

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # on [rows, heads, tokens, size]


class Block(nn.Module):
    """A pre-norm block that attends over [content; text so far].

    A model's states are large, and vary mostly along a few directions. So the block whitens its
    input and scales its output, by constants that `calibrate` measures once.
    """

    mean: Tensor
    whitening: Tensor
    gain: Tensor

    def __init__(self, width: int, heads: int, layer: int, origin: Origin) -> None:
        """It stands after `layer` of the layers of the model `origin`."""
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"a width of {width} cannot be split among {heads} heads")
        self.width, self.heads, self.layer, self.origin = width, heads, layer, origin
        self.text = nn.Linear(width, 3 * width)  # queries, keys and values
        self.content = nn.Linear(width, 2 * width)  # keys and values
        self.mix = nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)
        for weight in (*self.mix.parameters(), *self.down.parameters()):
            nn.init.zeros_(weight)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))
        self.register_buffer("gain", torch.ones(()))

    @torch.no_grad()
    def calibrate(self, states: Tensor) -> None:
        """`states` is [tokens, width]."""
        states = states.float()
        plain = nn.functional.rms_norm(states, [self.width])
        self.mean.copy_(plain.mean(dim=0))
        self.whitening.copy_(_whitening(plain, _STATE_RIDGE))
        self.gain.copy_(states.square().mean(dim=1).sqrt().median())

    @torch.no_grad()
    def start_as_copier(self, states: Tensor, tokens: Tensor) -> None:
        """Sets the attention to find the text's last token in the content, and to raise the next.

        Both are [rows, length, width]; `tokens` are the rows of the model's head for `states`.
        The text has the same keys, a little longer, and no values. So once a pair of tokens is
        written, it takes the attention from the content's, and is not raised again.
        """
        tokens = tokens.float() - tokens.float().mean(dim=(0, 1))
        tokens = nn.functional.rms_norm(tokens, [self.width])
        x = self._norm(states[:, 1:]).flatten(0, 1)
        gram = x.T @ x + _FIT_RIDGE * len(x) * torch.eye(self.width, device=x.device)
        # By least squares, the maps from a state to its own token and to the one before.
        own, before = (
            torch.linalg.solve(gram, x.T @ y.flatten(0, 1)) for y in (tokens[:, 1:], tokens[:, :-1])
        )
        # Each head matches tokens along the axes on which a state best tells the one before.
        spread = _whitening(tokens.flatten(0, 1), _TOKEN_RIDGE)
        _, axes = torch.linalg.eigh((x @ before @ spread).T.cov())
        code = (spread @ axes[:, -self.width // self.heads :]).repeat(1, self.heads)
        queries, keys = (_SHARPNESS * y @ code / (x @ y @ code).std() for y in (own, before))
        self.text.weight.copy_(torch.cat([queries, _TEXT_LEAD * keys, 0 * own], dim=1).T)
        self.content.weight.copy_(torch.cat([keys, own], dim=1).T)
        for bias in (self.text.bias, self.content.bias):
            bias.zero_()
        nn.init.eye_(self.mix.weight).mul_(_STRENGTH)

    def content_keys_and_values(self, states: Tensor) -> tuple[Tensor, ...]:
        return self._split(self.content(self._norm(states)))

    def forward(self, states: Tensor, attend: Attend) -> Tensor:
        """`attend` gets the text's queries, keys and values, and puts the content's before them."""
        attended = attend(*self._split(self.text(self._norm(states))))
        x = states + self.gain * self.mix(attended.transpose(1, 2).flatten(2)).float()
        x = x + self.gain * self.down(nn.functional.gelu(self.up(self._norm(x)))).float()
        out: Tensor = x.to(states.dtype)
        return out

    def save(self, path: Path, **training: Any) -> None:
        shape = {"width": self.width, "heads": self.heads, "layer": self.layer}
        model = {"model": self.origin.name, "model_weights": self.origin.weights}
        _FORMAT.write(path, self.state_dict(), **shape, **model, training=training)

    @classmethod
    def load(cls, path: Path) -> "Block":
        tensors, notes = _FORMAT.read(path)
        with interpreting(path):
            origin = Origin(notes["model"], notes["model_weights"])
            with torch.device("meta"):
                block = cls(notes["width"], notes["heads"], notes["layer"], origin)
            fill(block, tensors)
        return block.requires_grad_(False)

    def _norm(self, states: Tensor) -> Tensor:
        return (nn.functional.rms_norm(states.float(), [self.width]) - self.mean) @ self.whitening

    def _split(self, packed: Tensor) -> tuple[Tensor, ...]:
        parts = packed.unflatten(2, (-1, self.heads, self.width // self.heads))
        return tuple(parts.permute(2, 0, 3, 1, 4))


def fewest_heads(width: int) -> int:
    """A wide head tells tokens apart where a narrow one matches by chance."""
    return next(n for n in range(1, width + 1) if width % n == 0 and width // n <= _WIDEST_HEAD)


def _whitening(vectors: Tensor, ridge: float) -> Tensor:
    variances, axes = torch.linalg.eigh(vectors.T.cov(correction=0))
    spreads = (variances + ridge * variances.mean()).clamp(min=1e-6).sqrt()
    matrix: Tensor = axes / spreads @ axes.T
    return matrix
