"""vLLM's scheduler, with a prefix cache that tells steered blocks from others.

Keys and values that were computed under a bias differ from plain ones, but vLLM hashes a block by
its tokens alone. Here a block's hash also covers every span that biased a query up to its end. So
blocks before the first biased query are shared with all, and later ones between equal biases.
"""

import bisect
import copy
import hashlib
from collections.abc import Callable
from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from lapa2_ext.serving import biases, payload


class _SteeredHasher:
    def __init__(self, request: Any, rows: biases.Rows, block_size: int) -> None:
        self._stock: Callable[[Any], list[bytes]] = request._block_hasher
        self._plain, self._rows, self._block_size = request.block_hashes, rows, block_size
        self._changes, self._acting = biases.changes_of(rows), dict[int, bytes]()

    def __call__(self, request: Any) -> list[bytes]:
        """The hashes of the request's new blocks. vLLM's hasher goes on from its own last one."""
        steered, request.block_hashes = request.block_hashes, self._plain
        self._plain += self._stock(request)
        request.block_hashes = steered
        return [*map(self._hash, range(len(steered), len(self._plain)))]

    def _hash(self, block: int) -> bytes:
        plain: bytes = self._plain[block]
        end = (block + 1) * self._block_size
        if (stretch := bisect.bisect(self._changes, end)) not in self._acting:
            self._acting[stretch] = biases.acting_before(self._rows, end)
        acting = self._acting[stretch]
        return hashlib.shake_256(plain + acting).digest(len(plain)) if acting else plain


class _Guarded:
    hash_block_size: int
    grammar_compile_error_reqs: dict[str, RequestError]

    def add_request(self, request: Any) -> None:
        params = request.sampling_params
        if by_prompt := payload.decode(params and params.extra_args):
            own = next(iter(by_prompt.values()))
            if len(by_prompt) > 1:
                if (digest := payload.digest_of(request.prompt_token_ids or ())) not in by_prompt:
                    self._fail(request, "a prompt was changed after lapa2 had found its spans")
                own = by_prompt.get(digest, own._replace(rows=own.rows[:0]))
            request.sampling_params = copy.copy(params)
            request.sampling_params.extra_args = params.extra_args | {
                payload.KEY: payload.encode({"": own})
            }
            if request._block_hasher is not None:
                request._block_hasher = _SteeredHasher(request, own.rows, self.hash_block_size)
                request.block_hashes = []
                request.update_block_hashes()
        super().add_request(request)  # type: ignore[misc]

    def _fail(self, request: Any, message: str) -> None:
        """As vLLM ends one whose grammar is wrong. An exception here would stop the engine."""
        error = RequestError(code="validation_error", message=message)
        self.grammar_compile_error_reqs[request.request_id] = error
        request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR  # so it is never run


class _Scheduler(_Guarded, Scheduler):  # type: ignore[misc]
    pass


class _AsyncScheduler(_Guarded, AsyncScheduler):  # type: ignore[misc]
    pass


def scheduler(vllm_config: Any, **arguments: Any) -> Any:
    """In the place of a class, so that vLLM's choice between its two schedulers still holds."""
    kind = _AsyncScheduler if vllm_config.scheduler_config.async_scheduling else _Scheduler
    return kind(vllm_config=vllm_config, **arguments)
