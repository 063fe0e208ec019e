"""A tiny T5 and BART, documents for them, and the oracle for LAAM."""

import copy
import sys
from unittest import mock

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

from lapa2_ext.related.summarization.summarizer import Summarizer

WINDOW, END, WORDS = 48, 2, [f"Word{i}" for i in range(60)]
_NAMES = ["<pad>", "<s>", "</s>", "<unk>", ".", *WORDS]
_SHAPES = {
    "t5": {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    "bart": {
        **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 48),
        "max_position_embeddings": 128,
        "init_std": 0.3,
        "bos_token_id": 1,
        "decoder_start_token_id": END,
    },
}
_SHAPES["led"] = _SHAPES["bart"] | {"attention_window": 4}  # it has attention code of its own


def tiny_summarizer(family, trained=True):
    words = Tokenizer(models.WordLevel({name: i for i, name in enumerate(_NAMES)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(
        "<s> " * (family != "t5") + "$A </s>", special_tokens=[("<s>", 1), ("</s>", END)]
    )
    specials = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), _NAMES, strict=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=WINDOW, **specials)
    common = {"vocab_size": len(_NAMES), "d_model": 32, "pad_token_id": 0, "eos_token_id": END}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **common, **_SHAPES[family])
    model = AutoModelForSeq2SeqLM.from_config(config).eval()
    if trained:
        Summarizer(model, tokenizer).write_note()
    return model, tokenizer


def document(draw, sentences, most_words=6):
    lengths = [draw.randint(2, most_words) for _ in range(sentences)]
    return " ".join(" ".join(draw.choices(WORDS, k=n)) + "." for n in lengths)


def oracle_logits(model, source, decoded, length):
    """The stock eager model on one unpadded row, its cross-attention reweighted and renormalised.

    `length` counts the target's special tokens.
    """
    model = copy.deepcopy(model)
    for module in model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = "eager"
    code = sys.modules[type(model).__module__]
    eager, names = code.eager_attention_forward, {x: name for name, x in model.named_modules()}

    def attend(module, query, key, value, *arguments, **options):
        out, weights = eager(module, query, key, value, *arguments, **options)
        if not names[module].endswith(("EncDecAttention", "encoder_attn")):
            return out, weights
        for head in weights[0]:
            for step, row in enumerate(head, start=1):
                budget = max(length + 1 - step, 1)
                row[row.argsort(descending=True)[:budget]] *= budget
                row[-1] *= length + 1 - budget
                row /= row.sum()
        return (weights @ value).transpose(1, 2), weights

    with mock.patch.object(code, "eager_attention_forward", attend), torch.no_grad():
        return model(torch.tensor([source]), decoder_input_ids=torch.tensor([decoded])).logits[0]
