"""vLLM's offline engine, with steering."""

import copy
from typing import Any

import vllm

from lapa2_ext.hf.head_files import HeadsFile
from lapa2_ext.serving import plugin
from lapa2_ext.serving.steerer import Steerer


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

    def _add_request(self, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        if plugin.NAME in (extra_args := dict(getattr(params, "extra_args", None) or {})):
            if steering := self._steerer.steering(extra_args.pop(plugin.NAME), None):
                if not (ids := prompt.get("prompt_token_ids")):
                    raise ValueError("a steered request needs tokens, and not embeddings alone")
                extra_args |= self._steerer.for_prompts([list(ids)], steering)
            params = copy.copy(params)
            params.extra_args = extra_args
        return super()._add_request(prompt, params, *args, **kwargs)
