"""The spans of the requests that a worker is running."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from lapa2_ext.serving import biases, plugin


class Requests(LogitsProcessor):  # type: ignore[misc]
    """It changes no logit. vLLM tells a logits processor which slot each request has, and an
    attention backend only which slots are in the batch. A slot is overwritten by its next request,
    so nothing is left to clean up."""

    latest: ClassVar["Requests"]  # of this process: the backend is built right after it

    def __init__(self, config: Any, state: Any) -> None:
        plugin.require_supported(config)
        for name, layer in config.compilation_config.static_forward_context.items():
            is_ours = type(layer) is Attention and type(layer.impl).__module__.startswith(
                __package__
            )
            if isinstance(layer, AttentionLayerBase) and not is_ours:
                raise ValueError(
                    f"lapa2 cannot steer {name}, which is a {type(layer).__name__} "
                    "with another attention backend"
                )
        self._rows = np.zeros(
            (state.max_num_reqs, biases.MAX_SPANS, len(biases.Column)), np.float32
        )
        Requests.latest = self

    @classmethod
    def validate_params(cls, params: Any) -> None:
        """vLLM calls this in the front end, for a request from any route."""
        if plugin.NAME in (params.extra_args or ()):
            raise ValueError(
                "lapa2 settings go at the top of a request's body, or to lapa2_ext.serving.LLM"
            )
        biases.refuse_forged(params.extra_args)

    def add_request(self, slot: int, params: Any) -> bool:
        self._rows[slot] = 0
        for rows in biases.decode(params.extra_args).values():  # the scheduler has left one
            self._rows[slot, : len(rows)] = rows
        return False

    def apply(self, logits: Tensor, context: Any) -> Tensor:
        return logits

    def rows(self, slots: np.ndarray[Any, Any], padded: int) -> biases.Rows:
        rows = np.zeros((padded, *self._rows.shape[1:]), np.float32)
        rows[: len(slots)] = self._rows[slots[:padded]]
        return rows
