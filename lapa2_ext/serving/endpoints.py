"""The `lapa2` key in vLLM's OpenAI server. These routes stand in for vLLM's, behind its API key.
They find the spans before anything is generated or streamed, and then call vLLM's own."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import VLLMValidationError

from lapa2_ext.control.messages import SYSTEM_ROLES, checked_messages, words_of
from lapa2_ext.prompts.chat import Marks
from lapa2_ext.prompts.locator import Locator, decode
from lapa2_ext.serving import payload, plugin
from lapa2_ext.serving.steerer import Steered, Steerer

# They generate too, and would ignore the key.
_UNSTEERED = (
    *("/v1/chat/completions/batch", "/v1/responses", "/v1/messages", "/v1/decisions"),
    *("/cohere/v2/chat", "/inference/v1/generate", "/generative_scoring", "/invocations"),
)


class SteeredChatRequest(ChatCompletionRequest):  # type: ignore[misc]
    lapa2: Any = None


class SteeredCompletionRequest(CompletionRequest):  # type: ignore[misc]
    lapa2: Any = None


class Endpoints:
    name, required_tasks = plugin.NAME, ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        stock = {x.path: x for x in app.routes if isinstance(x, APIRoute) and "POST" in x.methods}

        def replace(path: str, endpoint: Callable[..., Any], *further: Any) -> None:
            dependencies = [*stock[path].dependencies, *further]
            app.add_api_route(path, endpoint, methods=["POST"], dependencies=dependencies)

        async def chat(request: SteeredChatRequest, raw_request: Request) -> Any:
            return await _answer(stock["/v1/chat/completions"], self._chat, request, raw_request)

        async def completion(request: SteeredCompletionRequest, raw_request: Request) -> Any:
            return await _answer(stock["/v1/completions"], self._completion, request, raw_request)

        replace("/v1/chat/completions", chat)
        replace("/v1/completions", completion)
        for path in stock.keys() & _UNSTEERED:
            replace(path, stock[path].endpoint, Depends(self._refuse_steering))

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        config = engine_client.vllm_config
        self._steerer, self._state = Steerer(config), state
        self._steers_all = config.additional_config[plugin.NAME]["boost"] is not None

    async def _refuse_steering(self, raw_request: Request) -> None:
        body = await _fields_of(raw_request)
        try:
            payload.refuse_forged(body.get("vllm_xargs"))  # now, since a stream would have begun
        except ValueError as error:
            raise VLLMValidationError(str(error), parameter=payload.KEY) from None
        if self._steers_all or plugin.NAME in body:
            raise VLLMValidationError(
                f"{raw_request.url.path} cannot be steered, as "
                f"{'--boost' if self._steers_all else 'the lapa2 key'} asks; "
                "use /v1/chat/completions or /v1/completions",
                parameter=plugin.NAME,
            )

    async def _chat(self, request: Any) -> Any:
        has_system = any(
            message.get("role") in SYSTEM_ROLES and message.get("content")
            for message in request.messages
        )
        if not (steering := self._steerer.steering(request.lapa2, has_system)):
            return None
        messages, marks = checked_messages(request.messages), Marks()
        if steering.spans is None and not any(map(str.strip, words_of(messages, *SYSTEM_ROLES))):
            if request.lapa2 is None:
                return None
            raise ValueError("the chat has no system message to boost; name a text in spans")

        # vLLM renders the chat as it is, and with marks that tell where each message's words lie.
        server = self._state.openai_serving_chat
        rendered = await server.render_chat_request(request.model_copy())
        if isinstance(rendered, ErrorResponse):
            return rendered
        limits = request.build_tok_params(server.model_config)
        marked = await server.render_chat_request(
            request.model_copy(update={"messages": marks.around(request.messages)}),
            dataclasses.replace(limits, max_total_tokens=None, truncate_prompt_tokens=None),
        )
        if isinstance(marked, ErrorResponse):
            return marked

        def locate() -> Steered:
            ids, with_marks = (list(x[1][0]["prompt_token_ids"]) for x in (rendered, marked))
            chat = Locator(self._steerer.tokenizer, ids, "the chat")
            chat.messages = marks.found(
                messages, decode(self._steerer.tokenizer, with_marks), chat.text
            )
            return self._steerer.for_chat(chat, steering)

        return await asyncio.to_thread(locate)

    async def _completion(self, request: Any) -> Any:
        if not (steering := self._steerer.steering(request.lapa2, has_system_message=False)):
            return None
        if request.prompt_embeds is not None:
            raise ValueError("a steered request needs tokens, and not prompt_embeds")
        if steering.spans is None:
            raise ValueError("a completion has no system message to boost; name a text in spans")
        server = self._state.openai_serving_completion
        rendered = await server.render_completion_request(request.model_copy())
        if isinstance(rendered, ErrorResponse):
            return rendered
        prompts = [list(prompt["prompt_token_ids"]) for prompt in rendered]
        return await asyncio.to_thread(self._steerer.for_prompts, prompts, steering)


async def _fields_of(raw_request: Request) -> dict[str, Any]:
    """None, if the body is no JSON object. The route itself reports that."""
    try:
        body = await raw_request.json()
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}


async def _answer(
    stock: APIRoute, steer: Callable[[Any], Awaitable[Any]], request: Any, raw_request: Request
) -> Any:
    try:
        if plugin.NAME in (request.vllm_xargs or ()):
            raise ValueError("lapa2 settings go at the top of the body, and not in vllm_xargs")
        payload.refuse_forged(request.vllm_xargs)
        steered = await steer(request)
        if steered is not None and request.use_beam_search:
            raise ValueError("vLLM's beam search cannot be steered")
    except ValueError as error:
        raise VLLMValidationError(str(error), parameter=plugin.NAME) from None
    if isinstance(steered, ErrorResponse):
        return JSONResponse(steered.model_dump(), steered.error.code)
    if steered is not None:
        request.vllm_xargs = (request.vllm_xargs or {}) | steered
    return await stock.endpoint(request=request, raw_request=raw_request)
