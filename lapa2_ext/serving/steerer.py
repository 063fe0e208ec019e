"""From a request's settings and its prompt's tokens to the spans that the engine gets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from lapa2_ext.hf.locator import Locator
from lapa2_ext.hf.requests import Request, RequestBuilder
from lapa2_ext.serving import biases, checkpoints, plugin
from lapa2_ext.serving.settings import Settings, parse

NO_ECHO_GUARD = "the echo guard does not run in vLLM, so the model may recite a boosted label"
_MOST_PROMPTS = 128  # of a request, since each of them carries the spans of all


class Steered(NamedTuple):
    extra_args: dict[str, bytes]  # to add to the request's
    lacks_echo_guard: bool = False


class Steerer:
    def __init__(self, config: Any) -> None:
        model, self._boost = config.model_config, config.additional_config[plugin.NAME]["boost"]
        self.tokenizer = AutoTokenizer.from_pretrained(
            model.tokenizer,
            revision=model.tokenizer_revision,
            trust_remote_code=model.trust_remote_code,
        )
        self.heads = checkpoints.heads_of(config)
        self._builder = RequestBuilder(self.tokenizer, heads=self.heads)

    def settings(self, given: Any, has_system_message: bool) -> Settings | None:
        """None if the request is to be left alone."""
        if given is None and (self._boost is None or not has_system_message):
            return None
        settings = parse({} if given is None else given, self._boost)
        return settings if settings.steering.boost else None

    def for_chat(self, chat: Locator, settings: Settings) -> Steered:
        """`chat` knows where its messages lie."""
        return self._steered([self._builder.from_chat(chat, settings.steering)], settings)

    def for_prompts(self, prompts: Sequence[list[int]], settings: Settings) -> Steered:
        if len(prompts) > _MOST_PROMPTS:
            raise ValueError(
                f"a steered request has {len(prompts)} prompts; the limit is {_MOST_PROMPTS}"
            )
        if settings.steering.spans is None and not self.tokenizer.chat_template:
            raise ValueError("a plain prompt has no system message; name a text in spans")
        names = (
            ["the prompt"] if len(prompts) == 1 else map("prompt {}".format, range(len(prompts)))
        )
        requests = [
            self._builder.from_tokens(ids, len(ids), settings.steering, name)
            for ids, name in zip(prompts, names, strict=True)
        ]
        return self._steered(requests, settings)

    def _steered(self, requests: Sequence[Request], settings: Settings) -> Steered:
        by_prompt = {
            biases.digest_of(x.ids): biases.rows_of(x.spans, len(x.ids), settings.prefill)
            for x in requests
        }
        return Steered({biases.KEY: biases.encode(by_prompt)}, any(x.guarded for x in requests))
