"""The special tokens and the limits of summarisers other than T5 and BART."""

import string

import pytest
import transformers as hf
from support.summarizers import tiny_summarizer

from lapa2_ext import summarize

SIZES = {"vocab_size": 128, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
SIZES |= {f"{side}_ffn_dim": 16 for side in ("encoder", "decoder")}
SIZES |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
PIECES = [(x, 0.0) for x in ("<s>", "<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase)]


def first_inputs(model, tokenizer, document):
    """What the encoder and the decoder read first."""
    seen = {}
    for side in (model.get_encoder(), model.get_decoder()):
        side.register_forward_pre_hook(
            lambda module, _, named: (
                seen.setdefault(module, named["input_ids"][0].tolist()) and None
            ),
            with_kwargs=True,
        )
    summarize(model, tokenizer, document, length=3, exact=True)
    return [*seen.values()]


@pytest.mark.parametrize(
    ("kind", "target", "start", "forced", "opening"),
    [
        (hf.MBartTokenizer, "fr_XX", None, None, ["fr_XX"]),
        (hf.MBartTokenizer, None, None, None, ["de_DE"]),
        (hf.MBartTokenizer, None, "ro_RO", None, ["ro_RO"]),
        (hf.MBart50Tokenizer, "fr_XX", "</s>", None, ["</s>", "fr_XX"]),
        (hf.MBart50Tokenizer, None, "</s>", "ro_RO", ["</s>", "ro_RO"]),
    ],
)
def test_language_codes(kind, target, start, forced, opening):
    tokenizer = kind(vocab=PIECES, src_lang="de_DE", tgt_lang=target)
    model = hf.MBartForConditionalGeneration(hf.MBartConfig(**SIZES)).eval()
    start, forced = (x and tokenizer.convert_tokens_to_ids(x) for x in (start, forced))
    model.generation_config.update(decoder_start_token_id=start, forced_bos_token_id=forced)
    source, summary = first_inputs(model, tokenizer, "es regnet")
    assert source == tokenizer("es regnet").input_ids
    assert tokenizer.convert_ids_to_tokens(summary) == opening


def test_led_has_a_limit_on_each_side():
    limits = {"max_encoder_position_embeddings": 100, "max_decoder_position_embeddings": 16}
    config = hf.LEDConfig(attention_window=8, max_position_embeddings=16, **SIZES, **limits)
    model, tokenizer = hf.LEDForConditionalGeneration(config).eval(), tiny_summarizer("bart")[1]
    with pytest.warns(match="window of 96 tokens"):
        assert len(first_inputs(model, tokenizer, "Word1. " * 80)[0]) == 96
    with pytest.raises(ValueError, match="limit of 13"):
        summarize(model, tokenizer, "Word1.", length=14, exact=True)
