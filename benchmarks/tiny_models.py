"""A tiny model with random weights for each causal family, made by shrinking its default config."""

import contextlib
import dataclasses
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY, MOST_WEIGHTS = 64, 30_000_000
_TEMPLATE = (
    "<s>{% for m in messages %} {{ {'system': 3, 'user': 4, 'assistant': 5}[m.role] }} "
    "{{ m.content }} 2{% endfor %} 5"
)

# Each value, with the names under which the configs know it.
_SIZES: list[tuple[Any, str]] = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    (64, "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim"),
    (64, "lru_width input_embedding_size output_embedding_size attention_hidden_size"),
    (4, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
    (4, "decoder_attention_heads encoder_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads"),
    (16, "head_dim global_head_dim swa_head_dim v_head_dim kv_channels"),
    (32, "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff"),
    (32, "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size"),
    (32, "intermediate_size_mlp dense_intermediate_size ffn_hidden_size expert_ffn_hidden_size"),
    (32, "moe_shared_expert_intermediate_size"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok moe_topk moe_k"),
    (1, "n_group topk_group first_k_dense_replace"),
    (16, "kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (2, "index_block_size"),
    (32, "index_n_heads"),  # with few, many keys tie at a score of 0
    (16, "index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim"),
    (4, "linear_num_key_heads linear_num_value_heads linear_num_heads"),
    (8, "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size"),
    (8, "mamba_n_heads mamba_num_heads"),
    (16, "mamba_d_head mamba_head_dim"),
    (1, "mamba_n_groups n_groups"),
    (128, "mamba_d_ssm max_position_embeddings n_positions"),
    (
        14,
        "sliding_window sliding_window_size attention_window_size",
    ),  # it slides at the third token
    (10, "index_topk"),  # fewer than the keys
    (3, "index_topk_blocks"),
    (0, "pad_token_id num_kv_shared_layers num_nextn_predict_layers"),
    (1, "bos_token_id decoder_start_token_id"),
    (2, "eos_token_id"),
    (0.2, "initializer_range init_std"),  # so that attention is far from uniform
    (True, "is_decoder"),
]
_BY_NAME = {name: value for value, names in _SIZES for name in names.split()}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_ATTENTION_AT_2 = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}
_OWN: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("bailing_hybrid", "granitemoehybrid", "kimi_linear"), _HYBRID),
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": None}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32},
    },
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1},
    "dots3_note_text": {"shared_experts_intermediate_size": 32, "use_sliding_window": False},
    "kolibri1_1": {"index_num_heads": 2},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "hrm_text": {"initializer_range": 0.1},  # its loops would blow up the rounding of float32
    "jamba": _ATTENTION_AT_2,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "minimax_m3_vl_text": {
        "index_n_heads": 2,
        "layer_types": ["full_attention", "indexed_attention"] * 2,
    },
    "mamba2": {"num_heads": 8},
    "reformer": {
        "axial_pos_embds_dim": (32, 32),
        "axial_pos_shape": (8, 16),
        "attn_layers": ["local"],
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "attention_hidden_size": 128,
    },
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def _settings(kind: Any) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(kind)}
    settings = {name: value for name, value in _BY_NAME.items() if name in names}
    if "kv_lora_rank" in names:  # latent attention has a key for each head
        settings |= {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    for name in kind.sub_configs:
        if (inner := getattr(kind(), name)) is not None:
            with contextlib.suppress(Exception):  # the family is then too large, and untested
                settings[name] = type(inner)(**_settings(type(inner)))
    return settings | _OWN.get(kind.model_type, {})


def tiny(family: str) -> Any:
    kind = CONFIG_MAPPING[family]
    config = kind(**_settings(kind))
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(
            config, attn_implementation="eager"
        ).num_parameters()
    if size > MOST_WEIGHTS:
        raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", dtype=torch.float32
    )
    return model.eval()


def tokenizer() -> PreTrainedTokenizerFast:
    """The text "5 17" is the tokens 5 and 17, and the start token is 1."""
    names = ["0", "<s>", *map(str, range(2, VOCABULARY))]
    words = Tokenizer(WordLevel({name: token for token, name in enumerate(names)}, "0"))
    words.pre_tokenizer = WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", chat_template=_TEMPLATE)
