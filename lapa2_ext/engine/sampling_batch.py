"""From the logits of a step to each sequence's next token, under the options of `generate()`."""

import itertools

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lapa2_ext.control import methods
from lapa2_ext.engine.combining import Combiner
from lapa2_ext.engine.generation_config import ResolvedConfig
from lapa2_ext.engine.options import for_batch
from lapa2_ext.engine.sampling import RandomStream, draw
from lapa2_ext.engine.sequence import Sequence, left_padded
from lapa2_ext.hf import models
from lapa2_ext.hf.models import Model


class SamplingBatch:
    """Sequences that joined together. Logits processors, stopping criteria, a streamer and the
    method may keep a state for each row, so to them a finished sequence stays in its place."""

    def __init__(
        self, model: Model, tokenizer: PreTrainedTokenizerBase, sequences: list[Sequence]
    ) -> None:
        self._sequences = self.running = sequences
        self.options, method = sequences[0].options, sequences[0].group.steering.method
        ids, mask = left_padded([x.group.ids for x in sequences], models.device_of(model))
        options = for_batch(tokenizer, sequences, copies=1) | {"num_return_sequences": 1}
        self.config = config = ResolvedConfig.of(model, tokenizer, ids, mask, options)
        self.max_new_tokens, done = config.max_new_tokens, len(sequences[0].tokens)
        self.streams = {x: RandomStream(x.seed, done) for x in sequences if config.do_sample}
        self._ids = torch.cat([ids, ids.new_tensor([x.tokens for x in sequences])], dim=1)
        self._streamer, self._combiner = self.options.get("streamer"), None
        if method is not None and methods.combines(method):
            shape = len(method.branches()), len(ids), self.max_new_tokens
            history = ids.new_zeros(shape, dtype=torch.float32)
            for sequence, own in zip(sequences, history.unbind(dim=1), strict=True):
                if sequence.history is not None:
                    own[:, :done] = sequence.history[:, :done]
                sequence.history = own
            self._combiner = Combiner(method, history, done)
        if self._streamer is not None:
            self._streamer.put(self._ids.cpu())

    def scores(self, logits: Tensor) -> Tensor:
        """From the running sequences' logits, [branches, rows, vocabulary], up to the warpers."""
        if not (self._combiner or self.config.processors):
            return logits[0]
        running = {*self.running}
        rows: slice | list[int] = slice(None)
        if len(running) < len(self._sequences):
            rows = [row for row, x in enumerate(self._sequences) if x in running]
            logits, own = logits.new_zeros(len(logits), len(self._ids), logits.shape[2]), logits
            logits[:, rows] = own
        scores = self._combiner.scores(logits) if self._combiner else logits[0]
        processed: Tensor = self.config.processors(self._ids, scores)
        return processed[rows]

    def append(self, tokens: list[int]) -> None:
        config, chosen = self.config, dict(zip(self.running, tokens, strict=True))
        stopped = late = [False] * len(self._sequences)
        if (
            config.processors
            or config.criteria
            or config.limits
            or self._combiner
            or self._streamer is not None
        ):
            column = self._ids.new_tensor([chosen.get(x, config.pad) for x in self._sequences])
            self._ids = torch.cat([self._ids, column[:, None]], dim=1)
            stopped, late = (
                x(self._ids, None).tolist() if x else late for x in (config.criteria, config.limits)
            )
            if self._combiner:
                self._combiner.append(column)
            if self._streamer is not None:
                self._streamer.put(column.cpu())
        for sequence, is_stopped, is_late in zip(self._sequences, stopped, late, strict=True):
            if (token := chosen.get(sequence)) is None:
                continue
            sequence.tokens.append(token)
            is_over = any(x.is_over(sequence.tokens) for x in sequence.constraints)
            if is_stopped or is_over or token in config.end_tokens:
                sequence.finish_reason = "stop"
            elif is_late or len(sequence.tokens) >= self.max_new_tokens:
                sequence.finish_reason = "length"
        if self._streamer is not None and all(x.finish_reason for x in self.running):
            self._streamer.end()


def next_tokens(batches: list[SamplingBatch], logits: Tensor) -> None:
    """`logits` has the running sequences of one batch after those of another. Batches with the same
    options are warped and drawn from at once."""
    parts = iter(logits.split([len(batch.running) for batch in batches], dim=1))
    for _, alike in itertools.groupby(batches, lambda batch: id(batch.options)):
        own = [*alike]
        scores, config = [batch.scores(next(parts)) for batch in own], own[0].config
        joined = torch.cat(scores) if scores[1:] else scores[0]
        for row, sequence in enumerate(x for batch in own for x in batch.running):
            for constraint in sequence.constraints:
                constraint.restrict(sequence.tokens, joined[row])
        warped = config.warpers(None, joined)
        if config.do_sample:
            tokens, valid = draw(warped, [x.streams[y] for x in own for y in x.running])
        else:
            best, tokens = warped.max(dim=1)
            valid = best > -torch.inf
        if -1 in (chosen := tokens.where(valid, -1).tolist()):
            raise RuntimeError(
                "the next token's scores are NaN or all -inf: the model overflowed (try float32), "
                "or the options ban every token"
            )
        for batch in own:
            batch.append(chosen[: len(batch.running)])
            del chosen[: len(batch.running)]
