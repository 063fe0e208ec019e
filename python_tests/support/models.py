"""Tiny random models of each family, and the oracle for steering them."""

import copy
import math

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import AutoConfig, AutoModelForCausalLM, LogitsProcessor, PreTrainedTokenizerFast

VOCABULARY, PAD, WINDOW = 97, 0, 12

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,  # large enough that attention is far from uniform
    "pad_token_id": PAD,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_HYBRID = {
    **_GROUPED,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
FAMILIES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 48},
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": WINDOW},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "gemma2": {**_HYBRID, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 4},
    "gemma3_text": {**_HYBRID, "query_pre_attn_scalar": 4},
    "phi3": _GROUPED,
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "gpt_oss": {**_HYBRID, "num_local_experts": 2, "num_experts_per_tok": 1},
}


def tiny(family, seed=0, **changes):
    config = AutoConfig.for_model(family, **{**_COMMON, **FAMILIES.get(family, {}), **changes})
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def left_padded(rows):
    width = max(map(len, rows))
    ids = torch.tensor([[PAD] * (width - len(row)) + row for row in rows])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
    return {"input_ids": ids, "attention_mask": mask}


def oracle(model, tokens, prompt_length, boosts, layers=None, virtual=0, loop=None, **inputs):
    """The stock eager model on one unpadded row, with no cache and a hand-built 4D mask.

    `boosts` lists (start, stop, alpha). Positions count the `virtual` tokens of a PEFT adapter.
    `loop` is (start, stop, rule), and rule(layer, share, lengths) gives a further bias. Each layer
    then runs twice: once to find the share [heads, queries], and once with that bias.
    """
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    config, total = model.config, virtual + len(tokens)

    def mask_of(layer):
        kinds = getattr(config, "layer_types", None)
        slides = kinds is None or kinds[layer] == "sliding_attention"
        window = (getattr(config, "sliding_window", None) if slides else None) or total
        mask = torch.full((total, total), -math.inf)
        for query in range(total):
            mask[query, max(query - window + 1, 0) : query + 1] = 0
            if query >= virtual + prompt_length and (layers is None or layer in layers):
                for start, stop, alpha in boosts:
                    mask[query, start:stop] += alpha * math.log((query + 1) / (stop - start))
        return mask[None, None].to(model.device)

    def substitute(module, args, kwargs):
        queries = (args[0] if args else kwargs["hidden_states"]).shape[1]
        kwargs = {**kwargs, "attention_mask": mask_of(module.layer_idx)[:, :, -queries:]}
        if loop:
            start, stop, rule = loop
            share = module.forward(*args, **kwargs)[1][0, :, prompt_length:, start:stop].sum(-1)
            bias = rule(module.layer_idx, share, torch.arange(prompt_length, total) + 1)
            mask = kwargs["attention_mask"].repeat(1, len(share), 1, 1)
            mask[0, :, prompt_length:, start:stop] += bias.clamp(max=99)[..., None]
            kwargs["attention_mask"] = mask
        return args, kwargs

    if loop:
        inputs["use_cache"] = False
    for module in model.modules():
        if type(module).__name__.endswith("Attention"):
            module.register_forward_pre_hook(substitute, with_kwargs=True)
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens], device=model.device), **inputs)


def oracle_logits(model, prompt, new, boosts, **options):
    """The logits from which each of the `new` tokens was chosen."""
    return oracle(model, prompt + new[:-1], len(prompt), boosts, **options).logits[0, -len(new) :]


def run(model, inputs, steps=10, **options):
    return model.generate(
        **inputs, max_new_tokens=steps, output_logits=True, return_dict_in_generate=True, **options
    )


def assert_matches_oracle(model, out, prompts, boosts, **options):
    logits = torch.stack(out.logits, dim=1)
    assert len(logits) == len(prompts)
    for row, prompt in enumerate(prompts):
        new = out.sequences[row, -logits.shape[1] :].tolist()
        expected = oracle_logits(model, prompt, new, boosts[row], **options)
        torch.testing.assert_close(logits[row], expected, atol=1e-4, rtol=0)


def number_tokenizer():
    """The text "5 17" is the tokens 5 and 17, and the start token is 1."""
    names = ["0", "<s>", *map(str, range(2, VOCABULARY))]
    words = Tokenizer(WordLevel({name: token for token, name in enumerate(names)}, "0"))
    words.pre_tokenizer = WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>")


class Recorder(LogitsProcessor):
    """Keeps the scores that it is shown."""

    def __init__(self):
        self._steps = []

    def __call__(self, ids, scores):
        self._steps.append(scores.clone())
        return scores

    @property
    def scores(self):
        """[rows, steps, vocabulary]"""
        return torch.stack(self._steps, dim=1)
