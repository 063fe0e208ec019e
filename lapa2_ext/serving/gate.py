"""What stands before every route that we do not steer, including any that vLLM or a plugin adds.

Such a route would ignore the `lapa2` key, and vLLM asks for the API key only under some paths.
"""

import json
import re
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette._utils import get_route_path
from vllm import envs
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from lapa2_ext.serving import payload, plugin

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"

_OPEN = ("/ping", "/tokenize", "/detokenize")
_NOT_GENERATING = re.compile(
    r".*/(render|derender|count_tokens|cancel)|/v1/(un)?load_lora_adapter|/adapters"
    r"|/(sleep|wake_up|pause|resume|abort_requests|(start|stop)_profile|reset_\w+_cache)"
    r"|/(\w+_)?(weight|weights|elastic_ep)(_\w+)?|/release_kv_cache_memory|/checkpoint/\w+"
)


class Gate:
    """ASGI middleware. `args` are those of `vllm serve`."""

    def __init__(self, app: Any, args: Any) -> None:
        keys = [*filter(None, args.api_key or [envs.VLLM_API_KEY])]
        self._app, self._keys = app, keys and AuthenticationMiddleware(app, keys)
        options = args.additional_config[plugin.NAME]
        self._steers_all = options["boost"] is not None or options["file"] is not None

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        path = get_route_path(scope).rstrip("/") if scope.get("method") == "POST" else None
        if path is None or path in (CHAT, COMPLETION, *_OPEN):
            await self._app(scope, receive, send)
            return
        request, unread = Request(scope, receive), []
        if self._keys and not self._keys.verify_token(request.headers):
            answer = JSONResponse({"error": "Unauthorized"}, 401)
        else:
            unread.append({"type": "http.request", "body": (body := await request.body())})
            answer = self._answerer(path, _fields_of(body))

        async def receive_again() -> Any:
            return unread.pop() if unread else await receive()

        await answer(scope, receive_again, send)

    def _answerer(self, path: str, fields: dict[str, Any]) -> Any:
        """The route, or a refusal in OpenAI's shape."""
        try:
            self._require_unsteered(path, fields)
        except ValueError as cause:
            error = {"message": str(cause), "type": "BadRequestError", "param": plugin.NAME}
            return JSONResponse({"error": error | {"code": 400}}, 400)
        return self._app

    def _require_unsteered(self, path: str, fields: dict[str, Any]) -> None:
        payload.refuse_forged(fields.get("vllm_xargs"))  # now, since a stream would have begun
        if plugin.NAME in fields or (self._steers_all and not _NOT_GENERATING.fullmatch(path)):
            asker = "the lapa2 key" if plugin.NAME in fields else "--boost or --config"
            raise ValueError(
                f"{path} cannot be steered, as {asker} asks; use {CHAT} or {COMPLETION}"
            )


def _fields_of(body: bytes) -> dict[str, Any]:
    """None, if the body is no JSON object. The route itself reports that."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}
