"""Our attention backend for vLLM. The cache's layout and its writes are those of vLLM's own Triton
backend."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, AttentionType
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl

from lapa2_ext.attention.layers import Layers
from lapa2_ext.control.schedules import stand_in_among
from lapa2_ext.ops import backends, triton_backend
from lapa2_ext.ops.inputs import FLOAT8, MAX_DECODE_QUERIES
from lapa2_ext.ops.self_check import Form
from lapa2_ext.serving import checkpoints, hybrids, plugin
from lapa2_ext.serving.planner import Planner
from lapa2_ext.serving.requests import Requests
from lapa2_ext.serving.rotations import attention_layers, rotations_of
from lapa2_ext.serving.steps import Layer, Step, most_scratch

_log = init_logger("vllm.lapa2")  # vLLM shows only its own loggers


@dataclass
class Metadata:
    step: Step
    layers: dict[str, Layer]


class Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, spec: Any, names: list[str], config: Any, device: torch.device) -> None:
        super().__init__(spec, names, config, device)
        self._requests = Requests.latest
        self._planner = Planner(
            config.scheduler_config.max_num_seqs,
            min(1 + config.num_speculative_tokens, MAX_DECODE_QUERIES),
            checkpoints.heads_of(config) is not None,
            config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE,
            device,
        )
        self._layers = _layers_of(names, config, device)
        is_float8 = config.compilation_config.static_forward_context[names[0]].impl.is_float8
        kernel = backends.describe(device, Form(config.model_config.dtype, spec.head_size))
        if is_float8:
            kernel = f"{'Triton' if device.type == 'cuda' else 'PyTorch'}, since the cache is FP8"
        _log.info_once("lapa2 decodes with %s", kernel)
        shape = 1, spec.num_kv_heads, spec.block_size, 2 * spec.head_size
        cache = torch.zeros(shape, device=device, dtype=FLOAT8 if is_float8 else spec.dtype)
        for layer in {layer.kind: layer for layer in self._layers.values()}.values():
            self._planner.warm_up(layer, config.model_config.dtype, *cache.chunk(2, dim=3))

    @classmethod
    def get_cudagraph_support(cls, config: Any, spec: Any) -> Any:
        fits = 1 + config.num_speculative_tokens <= MAX_DECODE_QUERIES
        return AttentionCGSupport.UNIFORM_BATCH if fits else AttentionCGSupport.NEVER

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        batch = common_attn_metadata
        slots = hybrids.batch_slots if batch.req_idx is None else batch.req_idx
        if batch.causal is not True or batch.positions is None or slots is None:
            raise RuntimeError("lapa2 cannot steer this model: its attention is not plainly causal")
        requests, lengths = batch.num_reqs, batch.seq_lens_cpu_upper_bound
        step = self._planner.plan(
            self._requests.rows(slots, requests),
            batch.query_start_loc_cpu.numpy(),
            batch.max_query_len,
            batch.positions[: batch.num_actual_tokens],
            batch.query_start_loc,
            batch.seq_lens[:requests],
            batch.block_table_tensor[:requests],
            None if lengths is None else lengths[:requests].numpy(),
        )
        return Metadata(step, self._layers)


def _layers_of(names: list[str], config: Any, device: torch.device) -> dict[str, Layer]:
    count = config.model_config.hf_text_config.num_hidden_layers
    heads, rotations, layers = checkpoints.heads_of(config), rotations_of(config, device), {}
    stand_in = stand_in_among([*map(extract_layer_index, attention_layers(config))], count)
    for name in names:
        index, weights = extract_layer_index(name), None
        module = config.compilation_config.static_forward_context[name]
        if heads is not None:
            weights = heads.weights[index].split(module.num_heads)[get_tensor_model_parallel_rank()]
            weights = weights.to(device).contiguous()
        rotation = {index: rotations[name]} if name in rotations else {}
        layers[name] = Layer(
            module.num_heads,
            Layers(count, stand_in=stand_in, rotations=rotation).steering_of(index, weights),
            module.impl.scale,
            module.impl.logits_soft_cap or None,
            module.impl.sliding_window[0] + 1 or None,
            module.impl.sinks,
            *(module._k_scale, module._v_scale) * module.impl.is_float8,
        )
    return layers


class Impl(TritonAttentionImpl):  # type: ignore[misc]
    probed: list[Tensor] | None = None  # a pass that probes leaves the layer's queries here

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.alibi_slopes is not None or self.chunk_lookback > -1:
            raise ValueError("lapa2 cannot steer a model with ALiBi or chunked attention")
        if self.attn_type != AttentionType.DECODER:
            raise ValueError("lapa2 cannot steer a model with an encoder")
        self.is_float8 = self.kv_cache_dtype in plugin.FLOAT8_CACHES
        self.supports_quant_query_input = False  # our queries keep their precision

    def fused_output_quant_supported(self, quant_key: object) -> bool:
        return False

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not kv_cache.is_cpu:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
        elif kv_cache.numel():  # where vLLM's kernel would run in Triton's interpreter
            is_token, size = slot_mapping >= 0, kv_cache.shape[2]
            if self.is_float8:
                key, value = key / layer._k_scale, value / layer._v_scale
            both, slots = (
                torch.cat([key, value], dim=2)[: len(is_token)][is_token],
                slot_mapping[is_token],
            )
            if self.is_float8:
                most = torch.finfo(FLOAT8).max
                both = both.clamp(-most, most).to(FLOAT8).view(kv_cache.dtype)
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
            # The KV cache gets all the memory that this pass leaves, and it steers nothing.
            query.new_empty(most_scratch(query), dtype=torch.uint8)
            return output.zero_()
        k, v = (kv_cache.view(FLOAT8) if self.is_float8 else kv_cache).chunk(2, dim=3)
        attn_metadata.step.run_layer(query, k, v, output, attn_metadata.layers[layer.layer_name])
        return output


class Backend(TritonAttentionBackend):  # type: ignore[misc]
    supported_kv_cache_dtypes = plugin.CACHES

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
