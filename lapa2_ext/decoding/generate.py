"""`generate`: from prompts to steered texts."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lapa2_ext.control import values
from lapa2_ext.decoding import loop, stock
from lapa2_ext.decoding.layout import Batch, Request, Row, lay_out
from lapa2_ext.decoding.options import with_defaults
from lapa2_ext.decoding.sampling import Sampler
from lapa2_ext.hf import call, decoder, models, rules
from lapa2_ext.hf.steer import require_unsteered

_DEFAULT_BATCH_ROWS = 16


@dataclass(frozen=True)
class Result:
    """One sample. `text` and `token_ids` are the continuation alone, without the end token."""

    prompt: str
    text: str
    token_ids: list[int]


def generate(
    model: Any,
    tokenizer: Any,
    prompts: str | Iterable[str],
    *,
    prefix: str | Sequence[str | None] | None = None,
    system: str | Sequence[str | None] | None = None,
    alpha: float | Sequence[float] | None = None,
    anchor: bool | Sequence[bool] = False,
    layers: Iterable[int] | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    **generation_options: Any,
) -> list[Result]:
    """Continue each prompt, with the attention kept on a prefix or a system message.

    `prefix`, `system`, `alpha` and `anchor` also take one value for each prompt.

    Args:
        prefix: a text to put before the prompt.
        system: a system message. The prompt is then the user's turn of a chat.
        alpha: the strength: 0 is off, and the default is 0.5.
        anchor: boost the prompt as well.
        layers: the layers to bias, by number; all by default.
        batch_size: prompts in one batch; by default, as many as make 16 rows.
        seed: makes sampling repeatable at any batch size. By default torch's generator gives one.
        generation_options: those of transformers' `generate()`, such as `num_return_sequences`.
            The defaults are 256 new tokens, and top-k 200 sampling unless the model's own
            settings sample.

    Returns:
        One result for each sample, in the order of the prompts.
    """
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    settings = (
        values.texts("prefix", prefix),
        values.texts("system", system),
        values.alphas(alpha),
        values.flags("anchor", anchor),
    )
    columns = [setting.for_rows(len(prompts)) for setting in settings]
    job = Job(model, tokenizer, generation_options, layers)
    rows = [job.lay_out(request) for request in map(Request, prompts, *columns)]
    return [result for _, samples in job.run(rows, batch_size, seed) for result in samples]


class Job:
    """A model with its options. Lay out every row first: then bad input costs no generation."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        options: dict[str, Any],
        layers: Iterable[int] | None = None,
    ) -> None:
        self._model, self._tokenizer = models.without_compile(model), tokenizer
        models.require_decoder(self._model)
        require_unsteered(self._model)
        self._layers = models.chosen_layers(self._model, layers)
        self._virtual = models.virtual_tokens(self._model)
        self.options = with_defaults(self._model, options)
        self.samples: int = self.setting("num_return_sequences") or 1
        self._obstacle = decoder.obstacle(self._model) or rules.obstacle(self._model, self.options)

    def setting(self, name: str) -> Any:
        return models.generation_setting(self._model, self.options, name)

    def lay_out(self, request: Request) -> Row:
        row = lay_out(self._tokenizer, request, self._virtual)
        length, window = self._virtual + len(row.ids), models.context_length(self._model)
        new = self._new_tokens(len(row.ids))
        if window is not None and length + new > window:
            raise ValueError(
                f"{length} prompt tokens and {new} new ones exceed the model's window of {window}"
            )
        if any(boost.alpha for boost in row.boosts):
            models.require_steerable(self._model)
            call.require_supported(self._model, self.options)
        return row

    def run(
        self, rows: Sequence[Row], batch_size: int | None, seed: int | None
    ) -> Iterator[tuple[Row, list[Result]]]:
        """Each row with its samples, in order, as its batch finishes."""
        size = max(_DEFAULT_BATCH_ROWS // self.samples, 1) if batch_size is None else batch_size
        if size < 1:
            raise ValueError(f"batch_size must be at least 1, not {size}")
        if seed is None:
            seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        for first in range(0, len(rows), size):
            part = rows[first : first + size]
            streams = itertools.product(
                [seed % 2**64], range(first, first + len(part)), range(self.samples)
            )
            new = iter(
                self._continue(Batch.of(part, self._virtual, self._model.device), [*streams])
            )
            for row in part:
                yield row, [self._result(row, next(new)) for _ in range(self.samples)]

    def _continue(self, batch: Batch, streams: list[tuple[int, ...]]) -> list[list[int]]:
        """The new tokens of each sample."""
        model, options, width = self._model, self.options, batch.ids.shape[1]
        streamer = options.get("streamer")
        try:
            if self._obstacle or decoder.length_obstacle(model, width + self._new_tokens(width)):
                return stock.decode(
                    model, self._tokenizer, batch, self._layers, streams[0], options
                )
            chosen = rules.Rules.of(model, self._tokenizer, batch.ids, batch.real, options)
            new = loop.decode(model, batch, self._layers, chosen, Sampler(streams), options)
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
        context = row.ids[-1:] if row.request.system is None else []
        before, whole, alone = (
            self._tokenizer.decode(
                part, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            for part in (context, context + ids, ids)
        )
        text = whole.removeprefix(before) if whole.startswith(before) else alone
        return Result(row.request.prompt, text, ids)
