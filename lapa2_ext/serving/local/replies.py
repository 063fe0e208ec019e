"""From a request's fields to its replies, each of which is written in a thread of its own."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lapa2_ext.control.messages import systems_of
from lapa2_ext.engine import stock
from lapa2_ext.engine.checked_reply import CheckedReply
from lapa2_ext.engine.engine import Engine
from lapa2_ext.engine.result import FinishReason, Result
from lapa2_ext.engine.sequence import RequestGroup, Seed, Sequence
from lapa2_ext.engine.streamer import TextStreamer
from lapa2_ext.hf.models import Model
from lapa2_ext.ops.inputs import KERNEL_SPANS
from lapa2_ext.prompts.vocabulary import vocabulary_of
from lapa2_ext.serving import plugin
from lapa2_ext.serving.defaults import FIELDS, Defaults
from lapa2_ext.serving.local.protocol import MOST_CHOICES
from lapa2_ext.serving.local.worker import Worker, tokens_of

_SAMPLING = ("temperature", "top_p", "top_k", "min_p")
_stock_loop = threading.Lock()  # it draws from torch's one generator


class _RequestEngine(Engine):
    """As in OpenAI's API, a text ends before its first stop text."""

    stop: tuple[str, ...] = ()

    def result(
        self, group: RequestGroup, ids: list[int], reason: FinishReason | None = None
    ) -> Result:
        result = super().result(group, ids, reason)
        if not (ends := [at for text in self.stop if (at := result.text.find(text)) >= 0]):
            return result
        texts = {name: getattr(result, name)[: min(ends)] for name in ("text", "reasoning")}
        return dataclasses.replace(result, **texts, finish_reason="stop")


class Reply:
    """It is its sequence's constraint, and so sees each token."""

    def __init__(self, engine: _RequestEngine, sequence: Sequence, worker: Worker) -> None:
        self._engine, self._sequence, self._worker = engine, sequence, worker
        self.prompt_tokens = len(sequence.group.ids) * (sequence.seed.sample == 0)
        self.has_checks = bool(sequence.group.steering.require)
        self._streamer: TextStreamer | None = None
        self._is_cancelled = False

    def write(self, on_piece: Callable[[str], object] | None) -> Result:
        """Under checks, there is only one piece."""
        engine, sequence = self._engine, self._sequence
        streamer, sequence.constraints = on_piece and TextStreamer(on_piece), (self,)
        self._streamer = None if self.has_checks else streamer
        checked = CheckedReply(engine, sequence) if self.has_checks else None
        try:
            while not self._is_cancelled:
                self._finish()
                if not self._is_cancelled and not (checked and checked.goes_on()):
                    result = (
                        checked.result
                        if checked
                        else engine.result(sequence.group, sequence.tokens, sequence.finish_reason)
                    )
                    if streamer:
                        streamer.show(result.text)
                    return result
            raise ConnectionAbortedError("the client has hung up")
        finally:
            sequence.constraints = ()

    def cancel(self) -> None:
        self._is_cancelled = True
        self._worker.drop(self._sequence)

    def restrict(self, reply: list[int], scores: Tensor) -> None:
        pass

    def is_over(self, reply: list[int]) -> bool:
        if self._streamer is None and not self._engine.stop:
            return self._is_cancelled
        result = self._engine.result(self._sequence.group, reply)
        if self._streamer is not None:  # its last characters may begin a stop text
            held = max(map(len, self._engine.stop), default=1) - 1
            self._streamer.advance(result.text[: max(len(result.text) - held, 0)])
        return self._is_cancelled or result.finish_reason == "stop"

    def _finish(self) -> None:
        engine, sequence = self._engine, self._sequence
        if engine.is_for_core(sequence) and tokens_of(sequence) <= self._worker.cache_tokens:
            self._worker.finish(sequence)
            return
        with _stock_loop:
            if not self._is_cancelled:
                stock.decode(engine.model, engine.tokenizer, engine.layers, [sequence])


class Replier:
    def __init__(
        self,
        model: Model,
        tokenizer: PreTrainedTokenizerBase,
        file: dict[str, Any],
        cache_tokens: int,
    ) -> None:
        self._model, self._tokenizer, self.defaults = model, tokenizer, Defaults(file)
        self._options = self.defaults.options | {"heads": file.get("heads")}
        self._samples = file.get("do_sample")
        engine, _ = Engine.for_call(model, tokenizer, 1, self._options)
        if (engine.setting("num_beams") or 1) > 1:
            raise ValueError("the server runs no beam search, so it takes no num_beams")
        self._worker = Worker(engine.core, file.get("batch_size", 32), cache_tokens)
        vocabulary_of(tokenizer)  # which the first request with a ban would wait for

    def replies_to(self, fields: dict[str, Any]) -> list[Reply]:
        """One for each choice. Raises ValueError with the cause."""
        fields = fields | self.defaults.changes(fields)
        fields["max_tokens"] = fields.get("max_completion_tokens") or fields.get("max_tokens")
        prompts = [fields["messages"]] if "messages" in fields else fields["prompt"]
        prompts, count = [prompts] if isinstance(prompts, str) else prompts, fields.get("n") or 1
        if len(prompts) * count > MOST_CHOICES:
            raise ValueError(f"a request may have {MOST_CHOICES} choices over all its prompts")
        keywords = self._keywords(fields)
        engine, (steering,) = _RequestEngine.for_call(self._model, self._tokenizer, 1, keywords)
        stop, seed = fields.get("stop") or (), engine.seed_for(fields.get("seed"))
        engine.stop, vars(engine)["core"] = (
            (stop,) if isinstance(stop, str) else (*stop,),
            self._worker,
        )
        has_others = steering.never or steering.require or any(steering.prefixes)
        replies = []
        for number, prompt in enumerate(prompts):
            if steering.boost and not (
                has_others or steering.spans is not None or steering.has_rule(prompt)
            ):
                raise ValueError("there is no system message to boost; name a text in spans")
            own = (
                steering
                if systems_of(prompt)
                or steering.spans
                or steering.examples
                or any(steering.prefixes)
                else steering.replace(boost=0)
            )
            group = engine.prepare(prompt, own, "the prompt")
            if (spans := max(len(request.spans) for request in group.requests)) > KERNEL_SPANS:
                raise ValueError(
                    f"{spans} spans or system messages exceed the limit of {KERNEL_SPANS}"
                )
            sequences = [engine.sequence(group, Seed(seed, number, x)) for x in range(count)]
            if (tokens := tokens_of(sequences[0])) > (most := self._worker.cache_tokens):
                raise ValueError(
                    f"the prompt and max_tokens take {tokens} tokens, and the cache holds {most}"
                )
            replies += [Reply(engine, sequence, self._worker) for sequence in sequences]
        return replies

    def _keywords(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Those of `generate`."""
        options = {
            x: fields[y]
            for x, y in FIELDS.items()
            if fields.get(y) is not None and y not in ("n", "stop", "seed")
        }
        if options.get("temperature", 1) < 1e-5:
            options = {x: y for x, y in options.items() if x not in _SAMPLING} | {
                "do_sample": False
            }
        elif self._samples or "temperature" in options:
            options["do_sample"] = True
        steering = {"boost": 0} if fields.get(plugin.NAME) is None else fields[plugin.NAME]
        steering = {name: value for name, value in steering.items() if value is not None}
        no_heads = {"heads": None} if steering.keys() & {"alpha", "schedule"} else {}
        return self._options | no_heads | options | steering
