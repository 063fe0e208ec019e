"""`require` under vLLM, whose tries are further requests to the same route."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from fastapi.responses import JSONResponse, StreamingResponse
from transformers import PreTrainedTokenizerBase
from vllm.sampling_params import StructuredOutputsParams

from lapa2_ext.checks.mending import Mender
from lapa2_ext.control.messages import checked_messages
from lapa2_ext.control.reasoning import reasoning_in
from lapa2_ext.control.steering import Steering
from lapa2_ext.control.tries import SAMPLING, Tries, Try
from lapa2_ext.prompts.replies import calls_one_of
from lapa2_ext.prompts.tokens import encode
from lapa2_ext.serving import plugin
from lapa2_ext.serving.settings import STEERING_KEYS

_OF_UNMENDED_TEXT = ("logprobs", "return_token_ids", "echo")

Choice = dict[str, Any]


class _Refusal(Exception):
    """It carries the route's own response."""


class CheckedRequest:
    """Within it, a completion's choice has a message too."""

    def __init__(
        self,
        request: Any,
        steering: Steering,
        tokenizer: PreTrainedTokenizerBase,
        route: Callable[[Any], Awaitable[Any]],
        shown: Callable[[list[str]], list[str]],
    ) -> None:
        for name in filter(
            lambda name: getattr(request, name) not in (None, False), _OF_UNMENDED_TEXT
        ):
            raise ValueError(f"require may mend a reply's text, so it cannot go with {name}")
        self._request, self._steering, self._tokenizer = request, steering, tokenizer
        self._route, self._responses = route, list[dict[str, Any]]()
        self._most_tokens = getattr(request, "max_completion_tokens", None) or request.max_tokens
        self._is_chat, self._shown = hasattr(request, "messages"), shown
        if not (self._is_chat or isinstance(request.prompt, str)):
            raise ValueError("with require, a completion's prompt must be one text")

    async def response(self) -> Any:
        """Its usage counts the new tokens of every try. A stream gets each reply in one piece."""
        try:
            choices = [await self._choice(index) for index in range(self._request.n or 1)]
        except _Refusal as refusal:
            return refusal.args[0]
        body, written = (
            self._responses[0],
            sum(x["usage"]["completion_tokens"] for x in self._responses),
        )
        body["usage"] |= {
            "completion_tokens": written,
            "total_tokens": body["usage"]["prompt_tokens"] + written,
        }
        for choice in () if self._is_chat else choices:
            choice["text"] = choice.pop("message")["content"]
        if not self._request.stream:
            return JSONResponse(body | {"choices": choices})
        return StreamingResponse(self._events(body, choices), media_type="text/event-stream")

    async def _choice(self, index: int) -> Choice:
        request, steering = self._request, self._steering
        prompt = checked_messages(request.messages) if self._is_chat else request.prompt
        tries = Tries[Choice](prompt, steering, request.temperature != 0, can_guide=False)
        tools = [tool.model_dump() for tool in getattr(request, "tools", None) or ()]
        for own in tries:
            try:
                choice = await self._draft(own, index, tries.mender, tools)
            except (_Refusal, ValueError):
                if not own.number:
                    raise
                break  # there is no room for its reminder or its spans
            if _is_call(choice, tools):
                tries.exempt(choice)
            else:
                await asyncio.to_thread(self._judge, tries, choice)
        choice, failed, count = tries.best()
        if failed and steering.fallback is not None:
            choice |= {
                "message": {"role": "assistant", "content": steering.fallback},
                "finish_reason": "stop",
            }
        return choice | {
            "index": index,
            plugin.NAME: {"failed": self._shown(failed), "tries": count},
        }

    async def _draft(self, own: Try, index: int, mender: Mender, tools: list[Any]) -> Choice:
        """The model writes freely. If it breaks what can be enforced, it writes once more."""
        settings = {x: y for x, y in own.steering.to_json().items() if x in STEERING_KEYS}
        settings["boost"] = own.steering.boost * own.steering.has_rule(own.prompt)
        changes: dict[str, Any] = {
            "messages" if self._is_chat else "prompt": own.prompt,
            plugin.NAME: settings,
        }
        is_greedy = self._request.temperature == 0
        changes |= SAMPLING if own.samples and is_greedy else {}
        if self._request.seed is not None or is_greedy:
            changes["seed"] = ((self._request.seed or 0) + 1000 * index + own.number) % 2**63
        choice = await self._written(changes)
        answer = _split(choice)[1]
        restarts = mender.must_restart(answer, is_whole=choice["finish_reason"] != "length")
        if _is_call(choice, tools) or not (restarts or mender.has_banned(answer)):
            return choice
        settings["never"] = [
            *settings.get("never", ()),
            *(x.parsed.argument for x in mender.bans if not x(answer)),
        ]
        if mender.json is not None:
            changes["structured_outputs"] = StructuredOutputsParams(
                json={"type": "array" if mender.restart_of(answer) == "[" else "object"}
            )
        if not (restarts and mender.opening) or getattr(
            self._request, "continue_final_message", False
        ):
            return await self._written(changes)
        if isinstance(own.prompt, str):
            changes["prompt"] = own.prompt + mender.opening
        else:
            changes["messages"] = [*own.prompt, {"role": "assistant", "content": mender.opening}]
            changes |= {"continue_final_message": True, "add_generation_prompt": False}
        if self._most_tokens:
            left = max(self._most_tokens - self._tokens_of(mender.opening), 1)
            changes["max_completion_tokens" if self._is_chat else "max_tokens"] = left
        choice = await self._written(changes)
        choice["message"]["content"] = mender.opening + (choice["message"]["content"] or "")
        return choice

    async def _written(self, changes: dict[str, Any]) -> Choice:
        whole = {"n": 1, "stream": False, "stream_options": None}
        response = await self._route(self._request.model_copy(update=whole | changes))
        if response is None or response.status_code != 200:  # None: the client has left
            raise _Refusal(response)
        self._responses.append(json.loads(response.body))
        choice: Choice = self._responses[-1]["choices"][0]
        return choice if self._is_chat else choice | {"message": {"content": choice["text"]}}

    def _judge(self, tries: Tries[Choice], choice: Choice) -> None:
        reasoning, answer = _split(choice)

        def fits(text: str) -> bool:
            return not self._most_tokens or self._tokens_of(reasoning + text) <= self._most_tokens

        mended = tries.mender.mended(answer, choice["finish_reason"] == "length", fits)
        if mended is not None and mended != answer:
            choice["message"]["content"] = reasoning + mended
            choice["finish_reason"] = (
                "stop" if tries.mender.is_too_long(answer) else choice["finish_reason"]
            )
        tries.judge(mended or answer, choice)

    def _tokens_of(self, text: str) -> int:
        return len(encode(self._tokenizer, text))

    def _events(self, body: dict[str, Any], choices: list[Choice]) -> Iterator[str]:
        chunk = {name: body[name] for name in ("id", "created", "model")}
        chunk["object"] = "chat.completion.chunk" if self._is_chat else body["object"]
        for choice in choices if self._is_chat else ():
            choice["delta"] = choice.pop("message")
            for index, call in enumerate(choice["delta"].get("tool_calls") or ()):
                call["index"] = index
        chunks = [chunk | {"choices": [choice]} for choice in choices]
        if self._request.stream_options and self._request.stream_options.include_usage:
            chunks.append(chunk | {"choices": [], "usage": body["usage"]})
        return (f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))


def _split(choice: Choice) -> tuple[str, str]:
    """Any reasoning that vLLM has left in the content, and the answer."""
    content = choice["message"]["content"] or ""
    return (reasoning := reasoning_in(content)), content.removeprefix(reasoning)


def _is_call(choice: Choice, tools: list[Any]) -> bool:
    return bool(choice["message"].get("tool_calls")) or calls_one_of(tools, _split(choice)[1])
