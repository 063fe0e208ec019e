"""The engine: a model with its method and options, which turns prompts into results."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from lapa2_ext.control import methods
from lapa2_ext.control.messages import Messages
from lapa2_ext.control.soft import SoftPrefix
from lapa2_ext.control.steering import Steering
from lapa2_ext.control.tries import SAMPLING, warn_of
from lapa2_ext.engine import generation_config, stock
from lapa2_ext.engine.checked_reply import CheckedReply
from lapa2_ext.engine.core import EngineCore
from lapa2_ext.engine.options import max_new_tokens, split, with_defaults
from lapa2_ext.engine.result import FinishReason, Result
from lapa2_ext.engine.runner import ModelRunner
from lapa2_ext.engine.sampling import random_seed
from lapa2_ext.engine.scheduler import Scheduler
from lapa2_ext.engine.sequence import RequestGroup, Seed, Sequence
from lapa2_ext.engine.streamer import TextStreamer, stream_whole
from lapa2_ext.hf import loading, models, soft, support
from lapa2_ext.hf.head_files import heads_for
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.steer import require_unsteered
from lapa2_ext.prompts.replies import Replies
from lapa2_ext.prompts.requests import RequestBuilder
from lapa2_ext.prompts.tokens import new_text


class Engine:
    """Prepare every prompt first: then bad input costs no generation.

    A prompt may have text prefixes of its own, as many as the method has. What the core cannot run
    goes to transformers' own loop.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: PreTrainedTokenizerBase,
        method: methods.Method | None = None,
        layers: Iterable[int] | None = None,
        reference_layout: bool = False,
        batch_size: int | None = None,
        **options: Any,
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
        self._replies, self._tools = Replies(tokenizer), template_options.get("tools")
        self._with_sampling: dict[int, dict[str, Any]] = {}
        self.continues_message = bool(template_options.get("continue_final_message"))
        self.options = with_defaults(self.model, self.given_options)
        self.scheduler = Scheduler(self.model, self.options, batch_size)
        self.samples = self.scheduler.samples
        self._is_steerable = False  # known to be
        self._unsupported_reason = support.unsupported_reason(
            self.model
        ) or generation_config.unsupported_reason(self.model, self.options)
        trained = [prefix for prefix in method.branches() if isinstance(prefix, SoftPrefix)]
        self._needs_core = bool(trained) or methods.combines(method)
        self._fits_core(slots=0)
        if trained:
            soft.require_fit(self.model, trained)

    @classmethod
    def for_call(
        cls, model: Model, tokenizer: PreTrainedTokenizerBase, rows: int, keywords: dict[str, Any]
    ) -> tuple[Self, list[Steering]]:
        """From the keywords of `generate`, which every entry point takes."""
        options: dict[str, Any] = keywords | {"heads": heads_for(model, keywords.get("heads"))}
        steerings = Steering.for_rows(rows, **Steering.take_from(options))
        return cls(model, tokenizer, keywords.get("method"), **options), steerings

    @functools.cached_property
    def core(self) -> EngineCore:
        runner = functools.partial(ModelRunner, self.model, self.layers, self.options)
        return EngineCore(self.model, self.tokenizer, runner)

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
        new = max_new_tokens(self.options, len(group.ids)) if new is None else new
        if (window := self._window) is not None and length + new > window:
            raise ValueError(
                f"{length} prompt tokens and {new} new ones exceed the model's window of {window}"
            )
        self._fits_core(length + new)
        if any(request.spans for request in group.requests) and not self._is_steerable:
            support.require_steerable(self.model)
            support.require_supported(self.model, self.options)
            self._is_steerable = True
        if steering.guidance and self._unsupported_reason:
            support.require_guidable(self.model)
        if steering.require and (self.setting("num_beams") or 1) > 1:
            raise ValueError(
                "require tries one reply after another, so it cannot go with num_beams"
            )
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

    def run_all(
        self, prompts: list[str | Messages], steerings: Iterable[Steering], seed: int | None
    ) -> list[Result]:
        names = (f"prompt {number}" for number in range(len(prompts)))
        groups = [*map(self.prepare, prompts, steerings, names)]
        has_checks = any(group.steering.require for group in groups)
        if (
            has_checks
            and self.options.get("streamer") is not None
            and len(groups) * self.samples > 1
        ):
            raise ValueError("with require, a streamer can show only one text")
        try:
            results = [*self.run(groups, 0, self.seed_for(seed))]
        finally:
            self.core.clear()
        kept = (
            x for i, x in enumerate(results) if groups[i // self.samples].steering.fallback is None
        )
        warn_of([result.failed for result in kept if result.failed], len(results))
        return results

    def seed_for(self, given: int | None) -> int:
        """A greedy call gives the same texts each time, even if a try of `require` samples."""
        return random_seed(given if given is not None or self.setting("do_sample") else 0)

    def run(self, groups: Iterable[RequestGroup], first: int, seed: int) -> Iterator[Result]:
        """Each prompt's samples in turn. `first` is the first prompt's number in the job."""
        checked: dict[Sequence, CheckedReply] = {}

        def sequences() -> Iterator[Sequence]:
            for number, group in enumerate(groups, start=first):
                for sample in range(self.samples):
                    sequence = self.sequence(group, Seed(seed % 2**64, number, sample))
                    if group.steering.require:
                        checked[sequence] = CheckedReply(self, sequence)
                    yield sequence

        def goes_on(sequence: Sequence, can_join: bool = True) -> bool:
            """Whether it has a further pass in the running batch. Any other pass runs now."""
            while sequence in checked and checked[sequence].goes_on():
                if (is_for_core := self.is_for_core(sequence)) and can_join:
                    return True
                self._finish(is_for_core, [sequence])
            return False

        self.core.drop_all()
        for sequence in self._scheduled(sequences(), goes_on):
            goes_on(sequence, can_join=False)
            if (reply := checked.pop(sequence, None)) is None:
                yield self.result(sequence.group, sequence.tokens, sequence.finish_reason)
            else:
                stream_whole(self.options.get("streamer"), sequence.group.ids, reply.result)
                yield reply.result

    def _scheduled(
        self, sequences: Iterator[Sequence], goes_on: Callable[[Sequence], bool]
    ) -> Iterator[Sequence]:
        parts: Iterable[tuple[bool, Iterator[Sequence]]] = itertools.groupby(
            sequences, self.is_for_core
        )
        if self.scheduler.whole:
            listed = [*sequences]
            parts = [(all(map(self.is_for_core, listed)), iter(listed))]
        for is_for_core, part in parts:
            if is_for_core and not self.scheduler.needs_static_batches:
                yield from self.scheduler.continuously(self.core, part, goes_on)
            else:
                finish = functools.partial(self._finish, is_for_core)
                yield from self.scheduler.in_batches(finish, part, pads=not is_for_core)

    def sequence(self, group: RequestGroup, seed: Seed) -> Sequence:
        options = self._options_for(group)
        if group.steering.require and options.get("streamer") is not None:
            options = options | {"streamer": None}  # it is shown only the reply that is kept
        return Sequence(group, options, seed)

    def with_sampling(self, options: dict[str, Any]) -> dict[str, Any]:
        """The same object each time, so that the tries that sample are drawn as one batch."""
        sampling = options | SAMPLING | {"do_sample": True}
        return self._with_sampling.setdefault(id(options), sampling)

    def tools_of(self, group: RequestGroup) -> list[Any]:
        return [*((group.steering.chat_data or {}).get("tools") or self._tools or ())]

    def joins(self, group: RequestGroup) -> bool:
        """Whether the new tokens go on with a text, and do not open one."""
        return (
            self.continues_message if group.is_chat else group.ids != [self.tokenizer.bos_token_id]
        )

    def result(
        self, group: RequestGroup, ids: list[int], reason: FinishReason | None = None
    ) -> Result:
        """From the new tokens."""
        ends = models.generation_setting(self.model, self._options_for(group), "eos_token_id")
        ids = list(itertools.takewhile(lambda token: token not in models.token_list(ends), ids))
        if group.is_chat:
            text, reasoning = self._replies.read(group.requests[0].ids, ids, self.joins(group))
        else:
            text, reasoning = new_text(self.tokenizer, ids, self.joins(group)), ""
        return Result(group.prompt, text, ids, reasoning, reason or "length")

    def _finish(self, is_for_core: bool, batch: list[Sequence]) -> None:
        if isinstance(streamer := self.options.get("streamer"), TextStreamer):
            streamer.read = functools.partial(self.result, batch[0].group)
        if not is_for_core:
            stock.decode(self.model, self.tokenizer, self.layers, batch)
            return
        self.core.drop_all()
        with self.core.patched():
            self.core.add(*batch)
            while self.core.running:
                self.core.step()

    def is_for_core(self, sequence: Sequence) -> bool:
        group = sequence.group
        return self._fits_core(max(group.widths) + max_new_tokens(self.options, len(group.ids)))

    def _fits_core(self, slots: int) -> bool:
        """Raises if it does not, and the stock loop cannot run the method."""
        reason = self._unsupported_reason or support.unsupported_length(self.model, slots)
        if reason and self._needs_core:
            raise ValueError(f"{type(self.method).__name__} cannot run, because {reason}")
        return reason is None

    def _options_for(self, group: RequestGroup) -> dict[str, Any]:
        return self._chat_options if group.is_chat else self.options

    @functools.cached_property
    def _chat_options(self) -> dict[str, Any]:
        ends = support.with_end_of_turn(self.model, self.tokenizer, self.options)
        return with_defaults(self.model, self.given_options | ends) if ends else self.options
