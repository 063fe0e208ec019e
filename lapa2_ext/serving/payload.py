"""What the front end works out for a request, on its way to the scheduler and the workers."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lapa2_ext.attention.formula import Column
from lapa2_ext.serving.biases import Rows

KEY = "lapa2_spans"  # in SamplingParams.extra_args


class Payload(NamedTuple):
    rows: Rows
    echoes: list[Any]  # one row of an `EchoGuard`'s table, or nothing
    never: Sequence[str]
    begun: int  # as in a `Request`


def encode(by_prompt: dict[str, Payload]) -> bytes:
    """The prompts of one completion request share their settings, so each has its own entry.

    The result is bytes because no JSON or form can make those. So a client cannot forge it on any
    route, and the engine need check nothing.
    """
    listed = {digest: (x.rows.tolist(), *x[1:]) for digest, x in by_prompt.items()}
    return json.dumps(listed).encode()


def refuse_forged(extra_args: object) -> None:
    if isinstance(extra_args, dict) and not isinstance(extra_args.get(KEY, b""), bytes):
        raise ValueError(f"{KEY} is internal, and a request cannot set it")


def decode(extra_args: dict[str, Any] | None) -> dict[str, Payload]:
    if not isinstance(encoded := (extra_args or {}).get(KEY), bytes):
        return {}
    return {
        digest: Payload(np.array(rows, np.float32).reshape(-1, len(Column)), *others)
        for digest, (rows, *others) in json.loads(encoded).items()
    }


def digest_of(prompt: Sequence[int]) -> str:
    return str(hash(tuple(prompt)))  # that of integers is the same in every process
