"""The routes, in the shapes of OpenAI's API."""

import asyncio
import functools
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from lapa2_ext.engine.result import Result
from lapa2_ext.serving import plugin
from lapa2_ext.serving.local import protocol
from lapa2_ext.serving.local.replies import Replier, Reply

MOST_REPLIES = 128  # that are being written or are waiting

Event = tuple[int, str | Result | BaseException]  # a choice's index, and its piece or its outcome


class Refusal(HTTPException):  # type: ignore[misc]
    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(status, message)
        self.field = field


def app_for(replier: Replier, names: Sequence[str], api_keys: Sequence[str]) -> FastAPI:
    """A request may call the model by any of these `names`, of which the first is listed."""

    def authorize(request: Request) -> None:
        given = request.headers.get("authorization", "").encode()
        if api_keys and not any(
            secrets.compare_digest(given, f"Bearer {x}".encode()) for x in api_keys
        ):
            raise Refusal(401, "the API key is missing or wrong")

    routes, v1 = _Routes(replier, names), APIRouter(prefix="/v1", dependencies=[Depends(authorize)])
    v1.add_api_route("/models", routes.models)
    v1.add_api_route("/chat/completions", routes.chat, methods=["POST"])
    v1.add_api_route("/completions", routes.completion, methods=["POST"])
    app = FastAPI(openapi_url=None)
    app.include_router(v1)
    app.add_api_route("/health", lambda: {"status": "ok"})
    app.add_exception_handler(HTTPException, lambda _, x: JSONResponse(_error(x), x.status_code))
    return app


def _error(error: HTTPException) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status_code < 500 else "server_error"
    field, message = getattr(error, "field", None), error.detail.encode(errors="replace").decode()
    return {"error": {"message": message, "type": kind, "param": field, "code": error.status_code}}


class _Routes:
    def __init__(self, replier: Replier, names: Sequence[str]) -> None:
        self._replier, self._names = replier, names
        self._threads, self._replies = ThreadPoolExecutor(MOST_REPLIES, "reply"), 0

    async def models(self) -> Response:
        model = {"id": self._names[0], "object": "model", "created": 0, "owned_by": "lapa2"}
        return JSONResponse({"object": "list", "data": [model]})

    async def chat(self, request: Request) -> Response:
        return await self._respond(request, protocol.ChatBody)

    async def completion(self, request: Request) -> Response:
        return await self._respond(request, protocol.CompletionBody)

    async def _respond(self, request: Request, kind: type[protocol.Body]) -> Response:
        body = await _body_of(request, kind)
        if body.model not in (None, *self._names):
            raise Refusal(
                404, f"there is no model {body.model!r:.80}, only {self._names[0]}", "model"
            )
        self._take_places(1)
        try:
            replies = await asyncio.to_thread(
                self._replier.replies_to, body.model_dump(exclude_unset=True)
            )
        except Exception as error:  # a chat template may raise anything
            raise Refusal(400, self._cause_of(error)) from None
        finally:
            self._replies -= 1
        self._take_places(len(replies))
        events = self._events(replies, request, bool(body.stream))
        shape = _Shape(self._names[0], kind is protocol.ChatBody, replies, self._replier)
        if not body.stream:
            results = {index: x async for index, x in events if isinstance(x, Result)}
            return JSONResponse(shape.whole([results[index] for index in sorted(results)]))
        first = await anext(events)  # an error before it still gets its status
        has_usage = bool(body.stream_options and body.stream_options.include_usage)
        return StreamingResponse(
            shape.stream(first, events, has_usage), media_type="text/event-stream"
        )

    def _take_places(self, count: int) -> None:
        if self._replies + count > MOST_REPLIES:
            raise Refusal(503, f"the server is busy with {MOST_REPLIES} replies; try again later")
        self._replies += count

    async def _events(
        self, replies: list[Reply], request: Request, streams: bool
    ) -> AsyncIterator[Event]:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def put(index: int, piece: str) -> None:
            loop.call_soon_threadsafe(events.put_nowait, (index, piece))

        def end(index: int, future: asyncio.Future[Result]) -> None:
            self._replies -= 1
            events.put_nowait((index, future.exception() or future.result()))

        def cancel(*_: object) -> None:
            for reply in replies:
                reply.cancel()

        for index, reply in enumerate(replies):
            on_piece = functools.partial(put, index) if streams else None
            loop.run_in_executor(self._threads, reply.write, on_piece).add_done_callback(
                functools.partial(end, index)
            )
        # The body has been read, so the only message left is that of a hang-up.
        (watch := asyncio.ensure_future(request.receive())).add_done_callback(cancel)
        try:
            left = len(replies)
            while left:
                index, event = await events.get()
                if isinstance(event, BaseException):
                    is_memory = isinstance(event, MemoryError) or "out of memory" in str(event)
                    raise Refusal(503 if is_memory else 400, self._cause_of(event))
                left -= isinstance(event, Result)
                yield index, event
        finally:
            watch.cancel()

    def _cause_of(self, error: BaseException) -> str:
        cause = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        return self._replier.defaults.without_secrets(cause)


async def _body_of(request: Request, kind: type[protocol.Body]) -> protocol.Body:
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > protocol.MOST_BYTES:
                raise Refusal(413, f"a request's body may have {protocol.MOST_BYTES:,} bytes")
        return kind.model_validate_json(data)
    except ClientDisconnect:
        raise Refusal(400, "the body was cut off") from None
    except ValidationError as error:
        first = error.errors()[0]
        field = str(first["loc"][0])[:80] if first["loc"] else None
        cause = (
            "this server cannot honour it" if first["type"] == "extra_forbidden" else first["msg"]
        )
        raise Refusal(400, f"{field or 'the body'}: {cause}", field) from None


class _Shape:
    def __init__(self, model: str, is_chat: bool, replies: list[Reply], replier: Replier) -> None:
        self._is_chat, self._replies, self._shown = is_chat, replies, replier.defaults.shown
        name, kind = ("chatcmpl", "chat.completion") if is_chat else ("cmpl", "text_completion")
        self._head: dict[str, Any] = {"id": f"{name}-{secrets.token_hex(12)}", "object": kind}
        self._head |= {"created": int(time.time()), "model": model}

    def whole(self, results: list[Result]) -> dict[str, Any]:
        choices = [self._choice(i, "message", x.text, x) for i, x in enumerate(results)]
        return self._head | {"choices": choices, "usage": self._usage(results)}

    async def stream(
        self, first: Event, events: AsyncIterator[Event], has_usage: bool
    ) -> AsyncIterator[str]:
        head = self._head | ({"object": "chat.completion.chunk"} if self._is_chat else {})
        results, begun = list[Result](), set[int]()

        def chunk(index: int, event: object) -> str:
            if isinstance(event, Result):
                results.append(event)
            text, result = ("", event) if isinstance(event, Result) else (str(event), None)
            choice = self._choice(index, "delta", text, result)
            if index in begun and self._is_chat:  # a client would join the roles
                del choice["delta"]["role"]
            begun.add(index)
            return _data(head | {"choices": [choice]})

        yield chunk(*first)
        try:
            async for event in events:
                yield chunk(*event)
            if has_usage:
                yield _data(head | {"choices": [], "usage": self._usage(results)})
        except Refusal as error:
            yield _data(_error(error))
        yield "data: [DONE]\n\n"

    def _choice(self, index: int, key: str, text: str, result: Result | None) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": index, "logprobs": None}
        choice |= {key: {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        choice["finish_reason"] = result and result.finish_reason
        if result and self._replies[index].has_checks:
            choice[plugin.NAME] = {"failed": self._shown(result.failed), "tries": result.tries}
        return choice

    def _usage(self, results: list[Result]) -> dict[str, int]:
        read, written = (
            sum(x.prompt_tokens for x in self._replies),
            sum(len(x.token_ids) for x in results),
        )
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _data(chunk: dict[str, Any]) -> str:
    return f"data: {json.dumps(chunk)}\n\n"
