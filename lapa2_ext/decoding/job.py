"""A model with its method and options, which turns requests into results a batch at a time."""

import gc
import itertools
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lapa2_ext.control import methods
from lapa2_ext.control.schedules import Schedule
from lapa2_ext.control.soft import SoftPrefix
from lapa2_ext.decoding import loop, stock
from lapa2_ext.decoding.layout import Batch, Layout, Request, Row
from lapa2_ext.decoding.options import with_defaults
from lapa2_ext.decoding.sampling import Sampler
from lapa2_ext.hf import call, decoder, echo, models, rules, soft
from lapa2_ext.hf.steer import require_unsteered

_DEFAULT_BATCH_TEXTS = 16


@dataclass(frozen=True)
class Result:
    """One sample. `text` and `token_ids` are the continuation alone, without the end token."""

    prompt: str
    text: str
    token_ids: list[int]


class Job:
    """Lay out every row first: then bad input costs no generation.

    A request may have text prefixes of its own, as many as the method has.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        options: dict[str, Any],
        method: methods.Method,
        schedule: Schedule,
        layers: Iterable[int] | None = None,
        reference_layout: bool = False,
    ) -> None:
        self._model, self._tokenizer = models.without_compile(model), tokenizer
        models.require_decoder(self._model)
        require_unsteered(self._model)
        self._method, self._layers = method, models.chosen_layers(self._model, layers)
        self._schedule = schedule
        joint = method._reference_joint if reference_layout else None
        self._layout = Layout(tokenizer, models.virtual_tokens(self._model), joint)
        self.options = with_defaults(self._model, options)
        self.samples: int = self.setting("num_return_sequences") or 1
        self._most_texts = math.inf  # in one batch; it falls when memory runs out
        self._is_steerable = False  # known to be
        self._obstacle = decoder.obstacle(self._model) or rules.obstacle(self._model, self.options)

        trained = [prefix for prefix in method.branches() if isinstance(prefix, SoftPrefix)]
        self._needs_our_loop = bool(trained) or methods.combines(method)
        self._uses_our_loop(slots=0)
        if trained:
            soft.require_fit(self._model, trained)

    def setting(self, name: str) -> Any:
        return models.generation_setting(self._model, self.options, name)

    def lay_out(self, request: Request) -> Row:
        row, window = self._layout.row(request), models.context_length(self._model)
        length = self._layout.virtual + max(len(branch.ids) for branch in row.branches)
        new = self._new_tokens(len(row.branches[0].without_filler().ids))
        if window is not None and length + new > window:
            raise ValueError(
                f"{length} prompt tokens and {new} new ones exceed the model's window of {window}"
            )
        self._uses_our_loop(length + new)
        if row.boosted:
            self._require_steerable()
        return row

    def batch_rows(self, wanted: int | None) -> int:
        if wanted is not None and wanted < 1:
            raise ValueError(f"batch_size must be at least 1, not {wanted}")
        return wanted or max(_DEFAULT_BATCH_TEXTS // self.samples, 1)

    def run(self, rows: Sequence[Row], first: int, seed: int) -> list[Result]:
        """The samples of one batch, row by row. `first` is its first row's number in the job."""
        if len(rows) > 1 and len(rows) * self.samples > self._most_texts:
            half = len(rows) // 2
            return self.run(rows[:half], first, seed) + self.run(rows[half:], first + half, seed)
        size = int(min(self.samples, self._most_texts))
        new: list[list[int]] = []
        try:
            for start in range(0, self.samples, size):
                samples = range(self.samples)[start : start + size]
                numbers = range(first, first + len(rows))
                new += self._continue(rows, [*itertools.product([seed % 2**64], numbers, samples)])
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or not self._halve(len(rows), size):
                raise
        else:
            return [self._result(rows[i // self.samples], ids) for i, ids in enumerate(new)]
        gc.collect()  # only here, past the handler, is the failed attempt's memory free
        return self.run(rows, first, seed)

    def _halve(self, rows: int, samples: int) -> bool:
        """Whether a smaller batch can be tried. The stock loop keeps a row's samples together."""
        least = 1 if self._obstacle is None else self.samples
        if rows * samples <= least or self.options.get("streamer") is not None:
            return False
        self._most_texts = max(rows * samples // 2, least)
        warnings.warn(
            f"out of memory; going on with {self._most_texts} texts at a time", stacklevel=1
        )
        return True

    def _require_steerable(self) -> None:
        if not self._is_steerable:
            models.require_steerable(self._model)
            call.require_supported(self._model, self.options)
            self._is_steerable = True

    def _uses_our_loop(self, slots: int) -> bool:
        """Raises if it cannot, and the stock loop cannot run the method."""
        obstacle = self._obstacle or decoder.length_obstacle(self._model, slots)
        if obstacle and self._needs_our_loop:
            raise ValueError(f"{type(self._method).__name__} cannot run, because {obstacle}")
        return obstacle is None

    def _continue(self, rows: Sequence[Row], streams: list[tuple[int, ...]]) -> list[list[int]]:
        """The new tokens of each sample."""
        model, options, streamer = self._model, self.options, self.options.get("streamer")
        if len(streams) < self.samples:
            options = options | {"num_return_sequences": len(streams)}
        by_branch = zip(*(row.branches for row in rows), strict=True)
        branches = [*itertools.chain(*by_branch)]
        batch = Batch.of(branches, model.device, self._layout.virtual, self._schedule)
        # Logits processors, stopping criteria and streamers see the first branch.
        shown = Batch.of([row.branches[0].without_filler() for row in rows], model.device)
        if self._schedule.echo_guard:
            texts = [[b.scheduled_text for b in row.branches if b.scheduled_text] for row in rows]
            options = options | echo.guarded(options, self._tokenizer, texts)
        try:
            if not self._uses_our_loop(batch.ids.shape[1] + self._new_tokens(shown.ids.shape[1])):
                return stock.decode(
                    model, self._tokenizer, batch, self._layers, streams[0], options
                )
            chosen = rules.Rules.of(model, self._tokenizer, shown.ids, shown.real, options)
            sampler = Sampler(streams)
            new = loop.decode(model, batch, self._method, self._layers, chosen, sampler, options)
        except Exception:
            if streamer is not None:
                streamer.end()  # or its reader in another thread would wait for ever
            raise
        if streamer is not None:
            streamer.end()
        return new

    def _new_tokens(self, prompt_tokens: int) -> int:
        return int(self.options.get("max_new_tokens") or self.options["max_length"] - prompt_tokens)

    def _result(self, row: Row, ids: list[int]) -> Result:
        end_tokens = models.token_list(self.setting("eos_token_id"))
        ids = list(itertools.takewhile(lambda token: token not in end_tokens, ids))
        # SentencePiece drops the space before a first word, so decode with a token of context.
        context = [] if row.request.chat else row.branches[0].ids[-1:]
        before, whole, alone = (
            self._tokenizer.decode(
                part, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            for part in (context, context + ids, ids)
        )
        text = whole.removeprefix(before) if whole.startswith(before) else alone
        return Result(row.request.prompt, text, ids)


def is_out_of_memory(error: BaseException) -> bool:
    on_cpu = "can't allocate memory" in str(error)  # torch has no class for this
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)
