"""Our attention backend for vLLM. The cache's layout and its writes are those of vLLM's own Triton
backend."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, AttentionType
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl

from lapa2_ext.attention.metadata import Layers
from lapa2_ext.control.schedules import carries_tone
from lapa2_ext.ops import kernels, self_check, triton_backend
from lapa2_ext.ops.backends import MAX_DECODE_QUERIES
from lapa2_ext.serving import checkpoints, plugin
from lapa2_ext.serving.requests import Requests
from lapa2_ext.serving.rotations import rotations_of
from lapa2_ext.serving.steps import OpCall, Planner


@dataclass
class Metadata:
    calls: list[OpCall]
    of_layers: dict[str, dict[str, Any]]  # by a layer's name: its own arguments of OpCall.attend


class Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, spec: Any, names: list[str], config: Any, device: torch.device) -> None:
        super().__init__(spec, names, config, device)
        self._requests, heads = Requests.latest, checkpoints.heads_of(config)
        captures = config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
        most = config.scheduler_config.max_num_seqs
        self._planner = Planner(most, heads is not None, captures, device)
        depths = Layers(config.model_config.hf_text_config.num_hidden_layers)
        self._of_layers, rotations = {}, rotations_of(config, device)
        for name in names:
            index, weights = extract_layer_index(name), None
            if heads is not None:
                count = config.compilation_config.static_forward_context[name].num_heads
                weights = heads.weights[index].split(count)[get_tensor_model_parallel_rank()]
            self._of_layers[name] = {
                "band": depths.band_of(index),
                "rotation": rotations.get(name),
                "has_floors": carries_tone(*depths.place_of(index)),
                "gate_weights": None if weights is None else weights.to(device),
            }
        if device.type == "cuda":  # now, since a kernel's first use must not fall in a capture
            for backend in (kernels, triton_backend):
                if backend.device_obstacle(device) is None:
                    self_check.failure(backend, device, spec.dtype, spec.head_size)

    @classmethod
    def get_cudagraph_support(cls, config: Any, spec: Any) -> Any:
        fits = 1 + config.num_speculative_tokens <= MAX_DECODE_QUERIES
        return AttentionCGSupport.UNIFORM_BATCH if fits else AttentionCGSupport.NEVER

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        batch = common_attn_metadata
        if batch.causal is not True or batch.positions is None or batch.req_idx is None:
            raise RuntimeError("lapa2 cannot steer this model: its attention is not plainly causal")
        requests = batch.num_reqs
        calls = self._planner.plan(
            self._requests.rows(batch.req_idx, requests),
            batch.query_start_loc_cpu.numpy(),
            batch.max_query_len,
            batch.positions[: batch.num_actual_tokens],
            batch.query_start_loc,
            batch.seq_lens[:requests],
            batch.block_table_tensor[:requests],
        )
        return Metadata(calls, self._of_layers)


class Impl(TritonAttentionImpl):  # type: ignore[misc]
    probed: list[Tensor] | None = None  # a pass that probes leaves the layer's queries here

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.alibi_slopes is not None or self.chunk_lookback > -1:
            raise ValueError("lapa2 cannot steer a model with ALiBi or chunked attention")
        if self.attn_type != AttentionType.DECODER or self.kv_cache_dtype.startswith(
            ("fp8", "int")
        ):
            raise ValueError("lapa2 cannot steer with an encoder or a quantised KV cache")

    def fused_output_quant_supported(self, quant_key: object) -> bool:
        return False

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not kv_cache.is_cpu:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
        elif kv_cache.numel():  # where vLLM's kernel would run in Triton's interpreter
            real, size = slot_mapping >= 0, kv_cache.shape[2]
            both, slots = torch.cat([key, value], dim=2)[: len(real)][real], slot_mapping[real]
            kv_cache[slots // size, :, slots % size] = both

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        **scales: None,
    ) -> Tensor:
        if attn_metadata is None:  # vLLM is measuring its memory, or we are probing
            if self.probed is not None:
                self.probed.append(query.clone())
            return output.zero_()
        k, v = kv_cache.split(self.head_size, dim=3)
        for call in attn_metadata.calls:
            call.attend(
                query,
                output,
                **attn_metadata.of_layers[layer.layer_name],
                **{"k": k, "v": v, "scale": self.scale, "sinks": self.sinks},
                softcap=self.logits_soft_cap or None,
                window=self.sliding_window[0] + 1 or None,
            )
        return output


class Backend(TritonAttentionBackend):  # type: ignore[misc]
    supported_kv_cache_dtypes = ("auto", "float16", "bfloat16")

    @staticmethod
    def get_name() -> str:
        return plugin.BACKEND

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= triton_backend.MAX_HEAD_SIZE

    @classmethod
    def _never(cls) -> bool:
        return False

    supports_non_causal = supports_rswa = supports_mm_prefix = supports_batch_invariance = _never
