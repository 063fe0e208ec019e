"""From a request's settings and its prompt's tokens to the spans that the engine gets."""

from collections.abc import Sequence
from typing import Any

from lapa2_ext.control.messages import checked_messages, with_examples
from lapa2_ext.control.steering import Steering
from lapa2_ext.prompts.chat import has_tools, texts_in
from lapa2_ext.prompts.echo import EchoGuard
from lapa2_ext.prompts.locator import Locator
from lapa2_ext.prompts.marks import Marks
from lapa2_ext.prompts.replies import end_of_turn
from lapa2_ext.prompts.requests import Request, RequestBuilder
from lapa2_ext.serving import biases, checkpoints, payload, plugin
from lapa2_ext.serving.payload import Payload
from lapa2_ext.serving.settings import parse

_MOST_PROMPTS = 128  # of a request, since each of them carries the spans of all

Steered = dict[str, bytes]  # to add to a request's extra_args


class Chat:
    """A request's messages with its examples, and a copy with marks around their words.
    `options` are those of the chat template."""

    def __init__(self, messages: Any, options: dict[str, Any], steering: Steering) -> None:
        self.messages, self.examples = with_examples(checked_messages(messages), steering.examples)
        self.options, self.marks = options, Marks()
        self.marked = self.marks.around(self.messages)


class Steerer:
    def __init__(self, config: Any) -> None:
        self._boost = config.additional_config[plugin.NAME]["boost"]
        self.tokenizer, self.heads = checkpoints.tokenizer_of(config), checkpoints.heads_of(config)
        self._builder = RequestBuilder(self.tokenizer)
        has_end = getattr(config.model_config.hf_text_config, "eos_token_id", None) is not None
        self._end_of_turn = end_of_turn(self.tokenizer) if has_end else None

    def stop_at_end_of_turn(self, params: Any) -> None:
        """For a chat's request or sampling parameters. The model's settings may lack that token."""
        if self._end_of_turn not in (None, self.tokenizer.eos_token_id) and not params.ignore_eos:
            params.stop_token_ids = [*(params.stop_token_ids or ()), self._end_of_turn]

    def parsed(self, given: Any) -> Steering:
        return parse(given, self._boost, self.heads)

    def steering(self, given: Any, has_system_message: bool | None) -> Steering | None:
        """None if the request is to be left alone. The offline engine cannot tell yet whether a
        prompt has a system message."""
        if given is None and (self._boost is None or not has_system_message):
            return None
        if (steering := self.parsed({} if given is None else given)).require:
            raise ValueError(
                "the offline engine cannot try again, so only the server takes require"
            )
        if has_system_message is None and self.tokenizer.chat_template:
            has_system_message = True
        has_rule = steering.spans or steering.examples or has_system_message
        if (steering.never or steering.examples) and not (steering.boost and has_rule):
            return steering.replace(spans=())
        return steering if steering.boost else None

    def for_chat(
        self, chat: Chat, ids: list[int], marked: list[int], steering: Steering
    ) -> Steered:
        """vLLM has rendered the chat to `ids`, and with its marks to `marked`."""
        locator, with_marks = (Locator(self.tokenizer, x, "the chat") for x in (ids, marked))
        locator.messages = chat.marks.found(chat.messages, with_marks.text, locator.text)
        locator.set_examples_apart(chat.examples)
        locator.documents = texts_in(chat.options.get("documents"))
        locator.has_tools = has_tools(self.tokenizer, chat.messages, chat.options)
        return self._steered([self._builder.from_chat(locator, steering)], steering)

    def for_prompts(self, prompts: Sequence[list[int]], steering: Steering) -> Steered:
        if len(prompts) > _MOST_PROMPTS:
            raise ValueError(
                f"a steered request has {len(prompts)} prompts; the limit is {_MOST_PROMPTS}"
            )
        if steering.examples:
            raise ValueError("examples are turns of a chat, so a plain prompt takes none")
        if steering.spans is None and not self.tokenizer.chat_template:
            raise ValueError("a plain prompt has no system message; name a text in spans")
        names = (
            ["the prompt"] if len(prompts) == 1 else map("prompt {}".format, range(len(prompts)))
        )
        requests = [
            self._builder.from_tokens(ids, len(ids), steering, name)
            for ids, name in zip(prompts, names, strict=True)
        ]
        return self._steered(requests, steering)

    def _steered(self, requests: Sequence[Request], steering: Steering) -> Steered:
        by_prompt = {payload.digest_of(x.ids): self._payload(x, steering) for x in requests}
        return {payload.KEY: payload.encode(by_prompt)}

    def _payload(self, request: Request, steering: Steering) -> Payload:
        rows = biases.rows_of(request.spans, request.length)
        echoes = EchoGuard.of(self.tokenizer, [request.guarded]).table[0].tolist()
        return Payload(rows, echoes, steering.never, request.begun)
