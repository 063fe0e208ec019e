"""The spans and guards of the requests that a worker is running."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from lapa2_ext.attention.formula import Column
from lapa2_ext.serving import biases, checkpoints, hybrids, payload, plugin
from lapa2_ext.serving.guards import Guards


class Requests(LogitsProcessor):  # type: ignore[misc]
    """vLLM tells a logits processor which slot each request has, and an
    attention backend only which slots are in the batch. A slot is overwritten by its next request,
    so nothing is left to clean up."""

    latest: ClassVar["Requests"]  # of this process: the backend is built right after it

    def __init__(self, config: Any, state: Any) -> None:
        plugin.require_supported(config)
        for name, layer in config.compilation_config.static_forward_context.items():
            is_ours = type(layer) is Attention and type(layer.impl).__module__.startswith(
                __package__
            )
            if isinstance(layer, AttentionLayerBase) and not (
                is_ours or isinstance(layer, MambaBase)
            ):
                raise ValueError(
                    f"lapa2 cannot steer {name}, which is a {type(layer).__name__} "
                    "with another attention backend"
                )
        if config.model_config.is_hybrid:
            hybrids.note_batches()
        self._rows = np.zeros((state.max_num_reqs, biases.MAX_SPANS, len(Column)), np.float32)
        self._guards = Guards(checkpoints.tokenizer_of(config), state)
        Requests.latest = self

    @classmethod
    def validate_params(cls, params: Any) -> None:
        """vLLM calls this in the front end, for a request from any route."""
        if plugin.NAME in (params.extra_args or ()):
            raise ValueError(
                "lapa2 settings go at the top of a request's body, or to lapa2_ext.serving.LLM"
            )
        payload.refuse_forged(params.extra_args)

    def add_request(self, slot: int, params: Any) -> bool:
        own = payload.decode(params.extra_args).get("")  # as the scheduler has left it
        self._rows[slot] = 0
        if own is not None:
            self._rows[slot, : len(own.rows)] = own.rows
        return self._guards.set(slot, own)

    def apply(self, logits: Tensor, context: Any) -> Tensor:
        return self._guards.apply(logits, context)

    def rows(self, slots: np.ndarray[Any, Any], padded: int) -> biases.Rows:
        rows = np.zeros((padded, *self._rows.shape[1:]), np.float32)
        rows[: len(slots)] = self._rows[slots[:padded]]
        return rows
