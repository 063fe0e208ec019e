"""vLLM's offline engine, with steering."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import vllm

from lapa2_ext.control.steering import Steering
from lapa2_ext.hf.head_files import HeadsFile
from lapa2_ext.serving import plugin
from lapa2_ext.serving.steerer import Chat, Steered, Steerer


class _Rendered(NamedTuple):
    prompt: Any
    messages: Any
    options: dict[str, Any]  # of the chat template
    render: Callable[[Any], Any]


class LLM(vllm.LLM):  # type: ignore[misc]
    """A request is steered by `SamplingParams(extra_args={"lapa2": settings})`.

    Args:
        heads: a file from `lapa2 calibrate`, to use in the place of the default.
        arguments: those of `vllm.LLM`.
    """

    def __init__(self, model: str, *, heads: HeadsFile | None = None, **arguments: Any) -> None:
        plugin.ask_for_plugin()
        super().__init__(model, **arguments | plugin.engine_arguments(arguments, None, heads))
        self._steerer = Steerer(self.llm_engine.vllm_config)
        self._last_chat: _Rendered | None = None

    def _preprocess_chat_one(self, conversation: Any, **options: Any) -> Any:
        """vLLM renders each chat just before it adds that chat's request."""
        render = functools.partial(super()._preprocess_chat_one, **options)
        given = {"tools": options.get("tools"), **(options.get("chat_template_kwargs") or {})}
        self._last_chat = _Rendered(render(conversation), conversation, given, render)
        return self._last_chat.prompt

    def _add_request(self, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        if plugin.NAME in (extra_args := dict(getattr(params, "extra_args", None) or {})):
            params = copy.copy(params)
            if self._last_chat is not None and self._last_chat.prompt is prompt:
                self._steerer.stop_at_end_of_turn(params)
            if steering := self._steerer.steering(extra_args.pop(plugin.NAME), None):
                prompt, steered = self._steered(prompt, steering)
                extra_args |= steered
            params.extra_args = extra_args
        return super()._add_request(prompt, params, *args, **kwargs)

    def _steered(self, prompt: Any, steering: Steering) -> tuple[Any, Steered]:
        """The prompt with any examples, and what to add to its request."""
        if not (ids := list(prompt.get("prompt_token_ids") or ())):
            raise ValueError("a steered request needs tokens, and not embeddings alone")
        if (last := self._last_chat) is None or last.prompt is not prompt:
            return prompt, self._steerer.for_prompts([ids], steering)
        chat = Chat(last.messages, last.options, steering)
        if steering.examples:
            prompt = last.render(chat.messages)
            ids = list(prompt["prompt_token_ids"])
        marked = list(last.render(chat.marked)["prompt_token_ids"])
        return prompt, self._steerer.for_chat(chat, ids, marked, steering)
