"""The `lapa2` key in vLLM's OpenAI server. These routes stand in for vLLM's, behind its API key.
They find the spans before anything is generated or streamed, and then call vLLM's own."""

import asyncio
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import VLLMValidationError

from lapa2_ext import settings_file
from lapa2_ext.control.messages import SYSTEM_ROLES, with_examples, words_of
from lapa2_ext.serving import payload, plugin
from lapa2_ext.serving.checked_request import CheckedRequest
from lapa2_ext.serving.defaults import Defaults
from lapa2_ext.serving.gate import CHAT, COMPLETION, Gate
from lapa2_ext.serving.steerer import Chat, Steerer


class SteeredChatRequest(ChatCompletionRequest):  # type: ignore[misc]
    lapa2: Any = None


class SteeredCompletionRequest(CompletionRequest):  # type: ignore[misc]
    lapa2: Any = None


class Endpoints:
    name, required_tasks = plugin.NAME, ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        stock = {x.path: x for x in app.routes if isinstance(x, APIRoute) and "POST" in x.methods}

        async def chat(request: SteeredChatRequest, raw_request: Request) -> Any:
            return await self._respond(stock[CHAT], self._chat, request, raw_request)

        async def completion(request: SteeredCompletionRequest, raw_request: Request) -> Any:
            return await self._respond(stock[COMPLETION], self._completion, request, raw_request)

        for path, endpoint in ((CHAT, chat), (COMPLETION, completion)):
            app.add_api_route(
                path, endpoint, methods=["POST"], dependencies=stock[path].dependencies
            )
        app.add_middleware(Gate, args=app.state.args)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        self._steerer, self._state = Steerer(engine_client.vllm_config), state
        options = engine_client.vllm_config.additional_config[plugin.NAME]
        file = settings_file.read(Path(options["file"])) if options["file"] else {}
        self._defaults = Defaults(
            file | ({"boost": options["boost"]} if file and options["boost"] is not None else {})
        )

    async def _respond(
        self,
        stock: APIRoute,
        steer: Callable[[Any], Awaitable[Any]],
        request: Any,
        raw_request: Request,
    ) -> Any:
        route = functools.partial(_answer, stock, steer, raw_request=raw_request)
        try:
            await asyncio.to_thread(self._apply_defaults, request, await raw_request.json())
            if not (request.lapa2 or {}).get("require"):
                return await route(request)
            steering = await asyncio.to_thread(self._steerer.parsed, request.lapa2)
            tokenizer, shown = self._steerer.tokenizer, self._defaults.shown
            return await CheckedRequest(request, steering, tokenizer, route, shown).response()
        except VLLMValidationError:
            raise
        except ValueError as error:
            cause = self._defaults.without_secrets(str(error))
            raise VLLMValidationError(cause, parameter=plugin.NAME) from None

    def _apply_defaults(self, request: Any, body: dict[str, Any]) -> None:
        """Only the body tells which fields the client has set, since vLLM fills some in."""
        _systems_in(getattr(request, "messages", []))
        fields = {name: getattr(request, name, None) for name, x in body.items() if x is not None}
        for name, value in self._defaults.changes(fields).items():
            setattr(request, name, value)

    async def _chat(self, request: Any) -> Any:
        """All that reads the messages runs in a thread, so that other requests go on."""
        self._steerer.stop_at_end_of_turn(request)
        systems = await asyncio.to_thread(_systems_in, request.messages)
        if not (steering := self._steerer.steering(request.lapa2, bool(systems))):
            return None
        if steering.spans is None and not (systems or steering.examples):
            raise ValueError("the chat has no system message to boost; name a text in spans")

        options = {"tools": request.tools, "documents": request.documents}
        options = (request.chat_template_kwargs or {}) | {x: y for x, y in options.items() if y}
        chat = await asyncio.to_thread(Chat, request.messages, options, steering)
        request.messages, _ = with_examples(request.messages, steering.examples)
        server = self._state.openai_serving_chat
        rendered = await server.render_chat_request(request.model_copy())
        if isinstance(rendered, ErrorResponse):
            return rendered
        limits = request.build_tok_params(server.model_config)
        marked = await server.render_chat_request(
            request.model_copy(update={"messages": chat.marked}),
            dataclasses.replace(limits, max_total_tokens=None, truncate_prompt_tokens=None),
        )
        if isinstance(marked, ErrorResponse):
            return marked
        ids, with_marks = (list(x[1][0]["prompt_token_ids"]) for x in (rendered, marked))
        return await asyncio.to_thread(self._steerer.for_chat, chat, ids, with_marks, steering)

    async def _completion(self, request: Any) -> Any:
        if not (steering := self._steerer.steering(request.lapa2, has_system_message=False)):
            return None
        if request.prompt_embeds is not None:
            raise ValueError("a steered request needs tokens, and not prompt_embeds")
        if steering.spans is None and not steering.examples:
            raise ValueError("a completion has no system message to boost; name a text in spans")
        server = self._state.openai_serving_completion
        rendered = await server.render_completion_request(request.model_copy())
        if isinstance(rendered, ErrorResponse):
            return rendered
        prompts = [list(prompt["prompt_token_ids"]) for prompt in rendered]
        return await asyncio.to_thread(self._steerer.for_prompts, prompts, steering)


def _systems_in(messages: list[Any]) -> list[str]:
    """pydantic may leave a list of parts as an iterator, so this first makes a list of each."""
    for message in messages:
        if isinstance(message.get("content"), Iterator):
            message["content"] = [*message["content"]]
    return words_of(messages, *SYSTEM_ROLES)


async def _answer(
    stock: APIRoute, steer: Callable[[Any], Awaitable[Any]], request: Any, raw_request: Request
) -> Any:
    if plugin.NAME in (request.vllm_xargs or ()):
        raise ValueError("lapa2 settings go at the top of the body, and not in vllm_xargs")
    payload.refuse_forged(request.vllm_xargs)
    steered = await steer(request)
    if steered is not None and request.use_beam_search:
        raise ValueError("vLLM's beam search cannot be steered")
    if isinstance(steered, ErrorResponse):
        return JSONResponse(steered.model_dump(), steered.error.code)
    if steered is not None:
        request.vllm_xargs = (request.vllm_xargs or {}) | steered
    return await stock.endpoint(request=request, raw_request=raw_request)
