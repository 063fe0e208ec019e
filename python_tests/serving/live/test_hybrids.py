"""Hybrid models in vLLM's real engine, against the eager oracle in transformers."""

import pytest
from support.serving import CASES, PLAIN, Served, place
from support.vllm_engine import SMALL, run

from lapa2_ext.serving import LLM, scheduler

_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "num_hidden_layers": 4}
FAMILIES = {
    "lfm2": {
        **{"layer_types": ["conv", "full_attention"] * 2, "conv_dim": 32, "block_dim": 32},
        "block_auto_adjust_ff_dim": False,
    },
    "granitemoehybrid": {
        **{"layer_types": ["mamba", "attention"] * 2, "position_embedding_type": "nope"},
        **{"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 16},
        **{"num_local_experts": 0, "shared_intermediate_size": 48, "attention_multiplier": 0.3},
    },
    "nemotron_h": {
        **{"hybrid_override_pattern": "M*-*", "head_dim": 8, "n_groups": 1, "chunk_size": 16},
        **{"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 4},
    },
    "qwen3_5_text": {
        **{"layer_types": ["linear_attention", "full_attention"] * 2, "head_dim": 32},
        **{"linear_num_key_heads": 1, "linear_num_value_heads": 2},
        **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    },
}
DEFAULT, IN_THE_PROMPT, WITH_FLOORS = CASES[7], CASES[5], CASES[6]


@pytest.mark.filterwarnings("error:the rotary encoding")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_and_the_prefix_cache(family, tmp_path, monkeypatch):
    def cached(case):
        return run(llm, served, [case], tokens=1)[0].num_cached_tokens

    served = Served.of(family, tmp_path, **_GROUPED | FAMILIES[family])
    llm = LLM(served.folder, enable_prefix_caching=True, max_num_batched_tokens=128, **SMALL)
    run(llm, served, [PLAIN, DEFAULT, WITH_FLOORS], tokens=3)

    # A state that was computed under a bias serves only requests with that bias.
    llm.reset_prefix_cache()
    assert cached(IN_THE_PROMPT) == 0 and cached(PLAIN) <= place("A", "B")[1] < cached(
        IN_THE_PROMPT
    )
    monkeypatch.setattr(scheduler.biases, "acting_before", lambda rows, end: b"")
    with pytest.raises(AssertionError, match="not close"):
        cached(IN_THE_PROMPT)


def test_an_untested_hybrid_is_refused_by_name(tmp_path):
    sizes = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_d_ssm": 64}
    served = Served.of("falcon_h1", tmp_path, **_GROUPED | sizes)
    with pytest.raises(ValueError, match="a hybrid model of type falcon_h1"):
        LLM(served.folder, **SMALL)
