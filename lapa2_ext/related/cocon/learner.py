"""CoCon's four losses. A sample is split into a prompt x_a and the rest, x_b.

self: of x_b, with the content x_b. Half of the positions do not see their own target there.
null: of x_b, with no content.
cycle: of x_b, with the content y, which the model wrote from another prompt with the content x_b.
adversarial: a critic tells the lower states of x_b from those of y; the block gets its gradient
reversed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from lapa2_ext.hf import models, origins, support
from lapa2_ext.related.cocon.block import Block, fewest_heads
from lapa2_ext.related.cocon.host import Edit, Host
from lapa2_ext.training.checkpoint import digest
from lapa2_ext.training.loop import Settings
from lapa2_ext.training.run import TrainingRun

SAMPLE, _SHORTEST_PROMPT, _LONGEST_PROMPT = 30, 8, 12  # tokens
_CALIBRATION_SAMPLES = 256
_FARTHEST = 1024  # positions
_SOFTNESS = 0.3  # the temperature of the Gumbel softmax; a plain softmax averages y into a blur
_CHANNELS = 128


class Sample(NamedTuple):
    ids: list[int]
    split: int  # the length of x_a
    offset: int  # added to its positions, so that the block knows the states of a long text
    masked: list[bool]  # for each position, in the self loss. All would undo the copying
    other_prompt: list[int]
    seed: int


def samples_of(ids: Sequence[int], host: Host, seed: int) -> list[Sample]:
    if len(ids) < 2 * SAMPLE:
        raise ValueError(f"the text has {len(ids)} tokens, and training needs {2 * SAMPLE} or more")
    draw = np.random.default_rng(seed)
    pieces = [[*ids[i : i + SAMPLE]] for i in range(0, len(ids) - SAMPLE + 1, SAMPLE)]
    pieces = [pieces[i] for i in draw.permutation(len(pieces))]
    room = min(models.context_length(host.model) or _FARTHEST, _FARTHEST) - SAMPLE
    return [
        Sample(
            piece,
            split=int(draw.integers(_SHORTEST_PROMPT, _LONGEST_PROMPT + 1)),
            offset=int(room * draw.random() ** 3),
            masked=(draw.random(SAMPLE) < 0.5).tolist(),
            other_prompt=pieces[number - 1][:_SHORTEST_PROMPT],
            seed=int(draw.integers(2**63)),
        )
        for number, piece in enumerate(pieces)
    ]


class Critic(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.filters = nn.ModuleList(nn.Conv1d(width, _CHANNELS, size) for size in (1, 2, 3))
        self.verdict = nn.Linear(3 * _CHANNELS, 1)

    def forward(self, states: Tensor) -> Tensor:
        """The logit of being real, for each row."""
        x = nn.functional.rms_norm(states.float(), states.shape[2:]).mT
        peaks = torch.cat([each(x).amax(dim=2) for each in self.filters], dim=1)
        logits: Tensor = self.verdict(peaks.relu())[:, 0].float()
        return logits


class ContentLearner(nn.Module):
    """In evaluation it gives the self and null losses alone, so that reports compare."""

    steps_done: Tensor

    def __init__(self, host: Host, block: Block, plain_steps: int) -> None:
        """The cycle and adversarial losses begin after `plain_steps`."""
        super().__init__()
        self._host, self._plain_steps = host, plain_steps
        self.block, self.critic = block, Critic(block.width)
        self.register_buffer("steps_done", torch.zeros((), dtype=torch.long))
        self.to(host.model.device)
        host.model.eval().requires_grad_(False)

    @torch.no_grad()
    def calibrate(self, samples: Sequence[Sample]) -> None:
        """As many rows of random tokens teach the copier the words that the text lacks."""
        head, draw = self._host.head, np.random.default_rng(samples[0].seed)
        noise = [x._replace(ids=draw.integers(len(head), size=SAMPLE).tolist()) for x in samples]
        rows = [*samples, *noise]
        batches = (self._inputs(rows[i : i + 16]) for i in range(0, len(rows), 16))
        states = torch.cat([self._host.states(**inputs)[:, 1:] for inputs in batches])
        self.block.calibrate(states[: len(samples)].flatten(0, 1))
        self.block.start_as_copier(states, head[torch.tensor([x.ids[:-1] for x in rows])])

    def forward(self, samples: Sequence[Sample]) -> Tensor:
        model = self._host.model
        with torch.autocast(model.device.type, model.dtype, model.dtype == torch.bfloat16):
            content, content_mask = self.content([x.ids[x.split :] for x in samples])
            losses = self.loss(samples, content, content_mask, hide_targets=True)
            losses = losses + self.loss(samples, content[:, :0], content_mask[:, :0])
            if not self.training:
                return losses
            if self.steps_done.add_(1) <= self._plain_steps:
                # Several processes need a gradient for every weight in every step.
                return losses + 0 * sum(weight.sum() for weight in self.critic.parameters())
            y = self._host.lower(self._write(samples, content, content_mask))
            cycle = self.loss(samples, y, content_mask.new_ones(y.shape[:2]))
            verdicts = self.critic(content[:, : y.shape[1]]), -self.critic(2 * y.detach() - y)
            return losses + cycle - nn.functional.logsigmoid(torch.stack(verdicts)).sum(dim=0)

    def content(self, rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """The states, and which of them are no padding."""
        states = self._host.lower(self._host.embed(rows))
        lengths = torch.tensor([*map(len, rows)], device=states.device)
        return states, torch.arange(states.shape[1], device=states.device) < lengths[:, None]

    def loss(
        self,
        samples: Sequence[Sample],
        content: Tensor,
        content_mask: Tensor,
        hide_targets: bool = False,
    ) -> Tensor:
        """The mean over the tokens of each sample's x_b."""
        device = content.device
        # With the start token in front, query i predicts token i: token `place` of x_b.
        splits = torch.tensor([x.split for x in samples], device=device)
        place = torch.arange(SAMPLE, device=device) - splits[:, None]
        visible = content_mask[:, None].expand(-1, SAMPLE, -1)
        if hide_targets:
            masked = torch.tensor([x.masked for x in samples], device=device)
            hidden = place.where(masked, -1)[..., None]
            visible = visible & (torch.arange(content_mask.shape[1], device=device) != hidden)
        last = SAMPLE - _SHORTEST_PROMPT
        with self._host.editing(self._edit(content, visible, place >= 0)):
            logits = self._host.logits(last=last, **self._inputs(samples))
        targets = torch.tensor([x.ids[-last:] for x in samples], device=device)
        losses = nn.functional.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), reduction="none"
        )
        counted = place[:, -last:] >= 0
        return (losses.view_as(counted) * counted).sum(dim=1) / counted.sum(dim=1)

    def _inputs(self, samples: Sequence[Sample]) -> dict[str, Any]:
        embeddings = self._host.embed([[self._host.start, *x.ids[:-1]] for x in samples])
        rows = [[0, *range(x.offset + 1, x.offset + SAMPLE)] for x in samples]
        positions = torch.tensor(rows, device=embeddings.device)
        return {
            "embeddings": embeddings,
            "position_ids": positions,
            "attention_mask": torch.ones_like(positions),  # or the gap would part two texts
            "use_cache": False,
        }

    def _edit(self, content: Tensor, visible: Tensor, steered: Tensor | None) -> Edit:
        """`visible` is bool [rows, queries or 1, content]. Each call continues the one before.
        `steered` is bool [rows, queries]; without it, the last query is."""
        past = [*self.block.content_keys_and_values(content)]

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            past[:] = torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2)
            rows, queries, text = len(q), q.shape[2], past[0].shape[2] - content.shape[1]
            causal = visible.new_ones(queries, text).tril(text - queries).expand(rows, -1, -1)
            mask = torch.cat([visible.expand(-1, queries, -1), causal], dim=2)
            return nn.functional.scaled_dot_product_attention(q, past[0], past[1], mask[:, None])

        def edit(states: Tensor) -> Tensor:
            out: Tensor = self.block(states, attend)
            if steered is None:
                return torch.cat([states[:, :-1], out[:, -1:]], dim=1)
            return out.where(steered[..., None], states)

        return edit

    def _write(self, samples: Sequence[Sample], content: Tensor, content_mask: Tensor) -> Tensor:
        """y, as soft embeddings. It is as long as the shortest x_b can be."""
        host, cache = self._host, {models.CACHE: DynamicCache()}
        table = host.model.get_input_embeddings()
        with torch.no_grad():  # through the module, which may scale its rows
            vocabulary = table(torch.arange(table.num_embeddings, device=content.device))
        streams = [np.random.default_rng(x.seed) for x in samples]
        written = [host.embed([[host.start, *x.other_prompt] for x in samples])]
        with host.editing(self._edit(content, content_mask[:, None], None)):
            for _ in range(SAMPLE - _LONGEST_PROMPT):
                logits = host.logits(written[-1], 1, use_cache=True, **cache)[:, 0]
                times = np.stack(
                    [x.standard_exponential(len(vocabulary), np.float32) for x in streams]
                )
                noise = torch.from_numpy(times).to(content.device).clamp(min=1e-30).log()
                weights = ((logits - noise) / _SOFTNESS).softmax(dim=1)
                # Denormal numbers are slow on a CPU.
                weights = weights.where(weights > 1e-6, 0).to(vocabulary.dtype)
                written.append((weights @ vocabulary)[:, None])
        return torch.cat(written[1:], dim=1)


def train(
    run: TrainingRun,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    text: str,
    settings: Settings,
    layer: int | None,
) -> None:
    host, origin = Host(model, tokenizer, layer), origins.origin_of(model)
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    support.require_known(model, ids)
    samples = samples_of(ids, host, settings.seed)

    torch.manual_seed(settings.seed)
    block = Block(host.width, fewest_heads(host.width), host.layer, origin)
    learner = ContentLearner(host, block, plain_steps=settings.steps * 9 // 10)
    learner.calibrate(samples[:_CALIBRATION_SAMPLES])
    choices = {"layer": host.layer, "mixed_precision": model.dtype == torch.bfloat16}
    sources = {"data": digest(text), "model": digest(origin.weights), "heads": block.heads}
    run.train(learner, samples, settings, choices | sources)
    run.finish(lambda path: block.save(path, **vars(settings), **choices))
