"""`Chat`: a conversation that keeps its KV cache from turn to turn."""

import queue
import threading
import weakref
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from lapa2_ext.control import values
from lapa2_ext.control.messages import Messages, checked_messages, systems_of, text_of
from lapa2_ext.control.steering import Steering
from lapa2_ext.control.tries import warn_of
from lapa2_ext.engine.core import EngineCore
from lapa2_ext.engine.engine import Engine
from lapa2_ext.engine.result import Result
from lapa2_ext.engine.streamer import TextStreamer
from lapa2_ext.hf import soft, support
from lapa2_ext.hf.call import ending_on_error
from lapa2_ext.hf.cpu_layers import cpu_layers
from lapa2_ext.hf.models import Model

Said = str | Mapping[str, Any] | Messages | None


class Chat:
    """A conversation. Each reply is the one that `generate` gives for the same messages, but only
    what has changed since the last one is read.

    Args:
        messages: those so far. The chat takes a copy of the list.
        system: a system message to put before them.
        settings: any of `generate`, such as `boost`, `tools` and `max_new_tokens`.

    Attributes:
        messages: a plain list, which you may edit, save or replace.
        settings: a plain dictionary, which you may change between turns.
        last: the `Result` of the last reply, or None.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: PreTrainedTokenizerBase,
        messages: Iterable[Mapping[str, Any]] = (),
        *,
        system: str | None = None,
        **settings: Any,
    ) -> None:
        self.model, self.tokenizer, self.settings = model, tokenizer, settings
        self.messages: list[Any] = [*messages]
        if values.text("system", system):
            if self.messages and systems_of(checked_messages(self.messages)):
                raise ValueError("the messages have a system message, so give no other")
            self.messages.insert(0, {"role": "system", "content": system})
        self.last: Result | None = None
        self._kept: tuple[object, EngineCore] | None = None
        self._streams = weakref.WeakSet[
            Generator[str, None, None]
        ]()  # one that is let go ends at once
        self._engine_for(settings)  # which refuses bad ones

    def send(self, message: Said = None, **settings: Any) -> Result:
        """Adds the message and the model's reply to `messages`. After an error, it adds neither.

        Args:
            message: the user's text, a message such as a tool's result, or a list of messages.
                With none, the model replies to `messages` as they stand.
            settings: these replace the chat's own, for this reply.
        """
        self._abandon_stream()
        return self._add(*self._reply(message, self.settings | settings))

    def stream(self, message: Said = None, **settings: Any) -> Generator[str, None, None]:
        """As `send`, but it yields the reply's text piece by piece. The chat changes only after the
        last piece, so a stream that you leave or that a later call overtakes adds nothing."""
        self._abandon_stream()
        if (self.settings | settings).get("streamer") is not None:
            raise ValueError("stream() yields the text itself, so give it no streamer")
        self._streams.add(pieces := self._pieces(message, self.settings | settings))
        return pieces

    def _pieces(self, message: Said, settings: dict[str, Any]) -> Generator[str, None, None]:
        """transformers' own loop can only call back, so the reply is written in a thread."""
        pieces, is_abandoned = queue.SimpleQueue[str | None](), threading.Event()

        class Streamer(TextStreamer):
            def put(self, ids: torch.Tensor) -> None:
                if is_abandoned.is_set():
                    raise CancelledError
                super().put(ids)

        with ThreadPoolExecutor(1) as thread:
            try:
                reply = thread.submit(
                    self._reply, message, settings | {"streamer": Streamer(pieces.put)}
                )
                reply.add_done_callback(lambda _: pieces.put(None))
                while (piece := pieces.get()) is not None:
                    yield piece
            finally:
                is_abandoned.set()
        self._add(*reply.result())

    def _abandon_stream(self) -> None:
        for pieces in [*self._streams]:
            pieces.close()

    def _reply(self, message: Said, settings: dict[str, Any]) -> tuple[list[Any], Result]:
        """The messages with the reply, and its result."""
        said = {"role": "user", "content": message} if isinstance(message, str) else message
        messages = [*self.messages, *([said] if isinstance(said, Mapping) else said or ())]
        with ending_on_error(settings.get("streamer")):
            engine, steering = self._engine_for(settings)
            group = engine.prepare(messages, steering, "the chat")
            self._keep_core(engine)
            seed = engine.seed_for(settings.get("seed"))
            (result,) = engine.run([group], self._prompt_number(messages), seed)
        warn_of([result.failed] * bool(result.failed and steering.fallback is None), 1)
        if not engine.continues_message:
            return [*messages, {"role": "assistant", "content": result.answer}], result
        *earlier, begun = messages
        return [*earlier, {**begun, "content": text_of(begun) + result.answer}], result

    def _engine_for(self, settings: dict[str, Any]) -> tuple[Engine, Steering]:
        keywords = {name: value for name, value in settings.items() if name != "seed"}
        engine, (steering,) = Engine.for_call(self.model, self.tokenizer, 1, keywords)
        if engine.samples != 1:
            raise ValueError("a chat takes one reply, so num_return_sequences must be 1")
        return engine, steering

    def _add(self, messages: list[Any], result: Result) -> Result:
        self.messages[:], self.last = messages, result
        return result

    def _prompt_number(self, messages: Messages) -> int:
        """It chooses among the random streams of a seed."""
        return 0

    def _keep_core(self, engine: Engine) -> None:
        """The cache holds for as long as the model does the same with two tokens, in which a
        change of its weights, its adapter, its device or its precision shows."""
        if support.unsupported_reason(engine.model):
            return
        with cpu_layers(engine.model):
            keys, last = (x[-1] for x in soft.keys_and_values(engine.model, [0, 1]))
        compiling = [engine.options.get(name) for name in ("compile_config", "disable_compile")]
        state = engine.layers, compiling, keys.device, keys.tolist(), last.tolist()
        if self._kept is not None and self._kept[0] == state:
            engine.core = self._kept[1]
        self._kept = state, engine.core
