"""The fields of a request. One that is not here cannot be honoured, and is refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

MOST_BYTES = 1_000_000  # of a body
MOST_NEW_TOKENS = 4096
MOST_CHOICES = 16  # of one request, over all its prompts

_Stop = Annotated[str, Field(min_length=1, max_length=200)]
_Tokens = Annotated[int, Field(ge=1, le=MOST_NEW_TOKENS)]
_Zero = Annotated[float, Field(ge=0, le=0)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _ResponseFormat(_Strict):
    type: Literal["text"]


class Body(_Strict):
    model: str | None = None
    lapa2: Any = None
    max_tokens: _Tokens | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0, le=10**9)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    # Clients send these with values that change nothing.
    user: str | None = None
    frequency_penalty: _Zero | None = None
    presence_penalty: _Zero | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] | None = None
    logprobs: Literal[False] | None = None


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=2000)]
    max_completion_tokens: _Tokens | None = None
    response_format: _ResponseFormat | None = None
    tool_choice: Literal["none"] | None = None
    store: Literal[False] | None = None


class CompletionBody(Body):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=MOST_CHOICES)]
    best_of: Literal[1] | None = None
    echo: Literal[False] | None = None
    suffix: None = None
