"""The engine: a model with its method and options, which runs requests a batch at a time."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from lapa2_ext.control import methods
from lapa2_ext.control.messages import Messages
from lapa2_ext.control.soft import SoftPrefix
from lapa2_ext.control.steering import Steering
from lapa2_ext.engine import generation_config, loop, stock
from lapa2_ext.engine.batch import Batch, left_padded
from lapa2_ext.engine.generation_config import ResolvedConfig
from lapa2_ext.engine.memory import BatchLimit
from lapa2_ext.engine.options import from_prompt, spanning_rows, split, with_defaults
from lapa2_ext.engine.printer import ReplyPrinter
from lapa2_ext.engine.result import Result
from lapa2_ext.engine.sampling import Sampler, random_seed
from lapa2_ext.hf import loading, models, soft, support
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.rotations import rotations_of
from lapa2_ext.hf.steer import require_unsteered
from lapa2_ext.prompts import guards
from lapa2_ext.prompts.replies import Replies
from lapa2_ext.prompts.requests import Request, RequestBuilder
from lapa2_ext.prompts.tokens import new_text

_BATCH_TEXTS = 16  # by default in a batch, and at most for each prompt of a chosen batch size
_MOST_SAMPLES = 100_000


@dataclass(frozen=True)
class RequestGroup:
    """A prompt's requests: one for each branch of the method."""

    prompt: str | Messages
    steering: Steering
    requests: list[Request]

    @property
    def boosted(self) -> bool:
        return any(request.spans for request in self.requests)

    @property
    def is_chat(self) -> bool:
        return self.steering.is_chat(self.prompt)

    @property
    def widths(self) -> set[int]:
        return {len(request.ids) for request in self.requests}


class Engine:
    """Prepare every prompt first: then bad input costs no generation.

    A prompt may have text prefixes of its own, as many as the method has.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: PreTrainedTokenizerBase,
        options: dict[str, Any],
        method: methods.Method | None = None,
        layers: Iterable[int] | None = None,
        reference_layout: bool = False,
    ) -> None:
        self.model, self.tokenizer = models.without_compile(model), tokenizer
        support.require_decoder(self.model)
        require_unsteered(self.model)
        loading.require_usable(tokenizer)
        self.method = method = method or methods.Prompt()
        self.layers = models.chosen_layers(self.model, layers)
        self._virtual = models.virtual_tokens(self.model)
        self.given_options, template_options = split(tokenizer, options)
        joint = method.reference_joint if reference_layout else None
        self._window = models.context_length(self.model)
        self.builder = RequestBuilder(
            tokenizer, self._virtual, joint, template_options, self._window
        )
        self._replies = Replies(tokenizer)
        self.continues_message = bool(template_options.get("continue_final_message"))
        self.options = with_defaults(self.model, self.given_options)
        self._whole: str | None = None  # the option for which a call must stay one batch
        self.samples: int = self.setting("num_return_sequences") or 1
        for name, what in (("num_return_sequences", "samples"), ("num_beams", "beams")):
            if (count := self.setting(name) or 1) > _MOST_SAMPLES:
                raise ValueError(f"{count:,} {what} ({name}) exceed the limit of {_MOST_SAMPLES:,}")
        self._limit = BatchLimit(_BATCH_TEXTS, "texts", "max_new_tokens, or shorten the prompt")
        self._is_steerable = False  # known to be
        self._obstacle = support.obstacle(self.model) or generation_config.obstacle(
            self.model, self.options
        )
        self._padded_slots = support.padded_slots(self.model)

        trained = [prefix for prefix in method.branches() if isinstance(prefix, SoftPrefix)]
        self._needs_our_loop = bool(trained) or methods.combines(method)
        self._uses_our_loop(slots=0)
        if trained:
            soft.require_fit(self.model, trained)

    def setting(self, name: str) -> Any:
        return models.generation_setting(self.model, self.options, name)

    def prepare(
        self,
        prompt: str | Messages,
        steering: Steering,
        name: str = "the prompt",
        new: int | None = None,
    ) -> RequestGroup:
        """`name` is the prompt's in errors. `new` replaces the options' count of new tokens."""
        group = RequestGroup(prompt, steering, self.builder.from_prompt(prompt, steering, name))
        support.require_known(self.model, (x for request in group.requests for x in request.ids))
        length = self._virtual + max(group.widths)
        if new is None:
            new = self._new_tokens(len(group.requests[0].without_filler()))
        if (window := self._window) is not None and length + new > window:
            raise ValueError(
                f"{length} prompt tokens and {new} new ones exceed the model's window of {window}"
            )
        self._uses_our_loop(length + new)
        if len(group.widths) > 1 and length + new > self._padded_slots:
            raise ValueError(
                f"{type(self.method).__name__} cannot run, because padding changes the model's "
                f"logits after {self._padded_slots} tokens"
            )
        if group.boosted:
            self._require_steerable()
        if any(request.needs_rotations for request in group.requests):
            self.layers = self.layers._replace(rotations=rotations_of(self.model))
        if steering.guidance and self._obstacle:
            support.require_guidable(self.model)
        return group

    def prepare_forced(
        self, prompt: str | Messages, steering: Steering, text: str, name: str = "the prompt"
    ) -> tuple[RequestGroup, list[int]]:
        """For a given continuation, whose tokens it returns too."""
        ids = self.builder.encoder.text(text)
        group = self.prepare(prompt, steering, name, len(ids))
        ids = self.builder.encoder.continuation(text) if self.joins(group) else ids
        support.require_known(self.model, ids)
        return group, ids

    def batch_rows(self, wanted: int | None) -> int:
        """How many prompts to `run` at a time. The choice also bounds the texts in a batch."""
        if wanted is not None and wanted < 1:
            raise ValueError(f"batch_size must be at least 1, not {wanted}")
        self._limit.size = _BATCH_TEXTS * (wanted or 1)
        return wanted or max(_BATCH_TEXTS // self.samples, 1)

    def run_all(
        self,
        prompts: Sequence[str | Messages],
        steerings: Iterable[Steering],
        batch_size: int | None,
        seed: int | None,
    ) -> list[Result]:
        names = (f"prompt {number}" for number in range(len(prompts)))
        groups = [*map(self.prepare, prompts, steerings, names)]
        self._whole = spanning_rows(self.options) if batch_size is None else None
        size = max(len(groups), 1) if self._whole else self.batch_rows(batch_size)
        if self._whole and len(groups) > 1:
            self._limit.remedy = f"the number of prompts: {self._whole} needs them in one batch"
        seed = random_seed(seed)
        batches = (self.run(groups[i : i + size], i, seed) for i in range(0, len(groups), size))
        return [result for batch in batches for result in batch]

    def run(self, groups: Sequence[RequestGroup], first: int, seed: int) -> list[Result]:
        """These prompts' samples, row by row. `first` is the first row's number in the job."""
        new: list[list[int]] = []

        def next_batch(texts: int) -> list[list[int]]:
            """Whole rows, or some of the samples of one."""
            row, sample = divmod(len(new), self.samples)
            own = groups[row : row + (1 if sample else max(texts // self.samples, 1))]
            own = self._padded_alike(own if self._whole else self._ending_alike(own))
            numbers, samples = range(first + row, first + row + len(own)), range(self.samples)
            streams = itertools.product([seed % 2**64], numbers, samples[sample : sample + texts])
            with support.taking_turns(self.model):
                return self._continue(own, [*streams])

        while left := len(groups) * self.samples - len(new):
            # A streamer reads one batch, and a prompt's beams compete with each other.
            least = self.samples if (self.setting("num_beams") or 1) > 1 else 1
            if self._whole or self.options.get("streamer"):
                least = left
            new += self._limit.run(next_batch, left, least)
        return [self.result(groups[i // self.samples], ids) for i, ids in enumerate(new)]

    def joins(self, group: RequestGroup) -> bool:
        """Whether the new tokens go on with a text, and do not open one."""
        if group.is_chat:
            return self.continues_message
        return group.requests[0].without_filler() != [self.tokenizer.bos_token_id]

    def _ending_alike(self, groups: Sequence[RequestGroup]) -> Sequence[RequestGroup]:
        """As many of the first as have the same end tokens."""
        ends = [self._options_for(group).get("eos_token_id") for group in groups]
        return groups[: len([*itertools.takewhile(lambda x: x is ends[0], ends)])]

    def _padded_alike(self, groups: Sequence[RequestGroup]) -> Sequence[RequestGroup]:
        """As many of the first as can share a batch in which each gets the text that it gets alone.

        `max_length` and `min_length` would count a row's padding.
        """
        counts_padding = self.setting("min_length") or not self.options.get("max_new_tokens")
        room = 0 if counts_padding and not self._whole else self._padded_slots - self._new_tokens(0)
        widest, is_ragged = 0, False
        for count, group in enumerate(groups):
            widest = max(widest, *group.widths)
            is_ragged |= group.widths != groups[0].widths
            if is_ragged and widest > room:
                if self._whole:
                    raise ValueError(
                        f"{self._whole} needs all prompts in one batch, but padding would change "
                        "this model's logits; if it keeps no state, give a batch_size"
                    )
                return groups[:count]
        return groups

    def _require_steerable(self) -> None:
        if not self._is_steerable:
            support.require_steerable(self.model)
            support.require_supported(self.model, self.options)
            self._is_steerable = True

    def _uses_our_loop(self, slots: int) -> bool:
        """Raises if it cannot, and the stock loop cannot run the method."""
        obstacle = self._obstacle or support.length_obstacle(self.model, slots)
        if obstacle and self._needs_our_loop:
            raise ValueError(f"{type(self.method).__name__} cannot run, because {obstacle}")
        return obstacle is None

    def _continue(
        self, groups: Sequence[RequestGroup], streams: list[tuple[int, ...]]
    ) -> list[list[int]]:
        """The new tokens of each sample."""
        model, options = self.model, self._options_for(groups[0])
        if isinstance(streamer := options.get("streamer"), ReplyPrinter):
            streamer.read = functools.partial(self.result, groups[0])
        texts_each = max(self.setting("num_beams") or 1, len(streams) // len(groups))
        options = from_prompt(streams[0][1], texts_each, options)
        if len(streams) < self.samples:
            options = options | {"num_return_sequences": len(streams)}
        by_branch = zip(*(group.requests for group in groups), strict=True)
        device = models.device_of(model)
        batch = Batch.of([*itertools.chain(*by_branch)], device, self.layers, self._virtual)
        # Logits processors, stopping criteria and streamers see the first branch.
        ids, real = left_padded([x.requests[0].without_filler() for x in groups], device)
        requests, never = [x.requests for x in groups], [x.steering.never for x in groups]
        options = options | guards.guarded(options, self.tokenizer, requests, never, ids.shape[1])
        if not self._uses_our_loop(batch.ids.shape[1] + self._new_tokens(ids.shape[1])):
            return stock.decode(model, self.tokenizer, batch, streams[0], options)
        config = ResolvedConfig.of(model, self.tokenizer, ids, real, options)
        new = loop.decode(model, batch, self.method, config, Sampler(streams), options)
        if streamer is not None:
            streamer.end()
        return new

    def _new_tokens(self, prompt_tokens: int) -> int:
        return int(self.options.get("max_new_tokens") or self.options["max_length"] - prompt_tokens)

    def _options_for(self, group: RequestGroup) -> dict[str, Any]:
        return self._chat_options if group.is_chat else self.options

    @functools.cached_property
    def _chat_options(self) -> dict[str, Any]:
        ends = support.with_end_of_turn(self.model, self.tokenizer, self.options)
        return with_defaults(self.model, self.given_options | ends)

    def result(self, group: RequestGroup, ids: list[int]) -> Result:
        """From the new tokens."""
        ends = models.generation_setting(self.model, self._options_for(group), "eos_token_id")
        ids = list(itertools.takewhile(lambda token: token not in models.token_list(ends), ids))
        if not group.is_chat:
            return Result(group.prompt, new_text(self.tokenizer, ids, self.joins(group)), ids)
        text, reasoning = self._replies.read(group.requests[0].ids, ids, self.joins(group))
        return Result(group.prompt, text, ids, reasoning)
