"""Running cases in vLLM's offline engine."""

import os

import vllm

from support.serving import PROMPT

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the tests can look inside
SMALL = {"dtype": "float32", "enforce_eager": True, "max_num_seqs": 8, "max_model_len": 160}
SMALL |= {"kv_cache_memory_bytes": 2**20, "block_size": 16}


def run(llm, served, cases, tokens=6, **options):
    """Checks each case, and returns the outputs."""
    options |= {"temperature": 0, "logprobs": 0, "max_tokens": tokens, "ignore_eos": True}
    params = [
        vllm.SamplingParams(
            **options, extra_args=(x.settings is not None and {"lapa2": x.settings}) or None
        )
        for x in cases
    ]
    outputs = llm.generate([{"prompt_token_ids": PROMPT}] * len(cases), params, use_tqdm=False)
    for case, output in zip(cases, outputs, strict=True):
        (reply,) = output.outputs
        log_p = [step[x].logprob for step, x in zip(reply.logprobs, reply.token_ids, strict=True)]
        case.check(served, list(reply.token_ids), log_p)
    return outputs
