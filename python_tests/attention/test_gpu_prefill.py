"""The way that a prefill takes on a GPU: its numbers on a CPU, and its work on meta tensors."""

import pytest
import torch
from support.chats import NAMES, chat, letter_tokenizer
from support.models import Recorder, tiny
from support.work import Work
from transformers import masking_utils

from lapa2_ext import Constant, HeadFloor, RuleBias, RuleGain, Span, generate, score, steered
from lapa2_ext.attention.attend import layer_attention
from lapa2_ext.attention.layers import Layers
from lapa2_ext.attention.metadata import with_tensors
from lapa2_ext.attention.rotation import Frequencies, Rotation
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.control.rule_gain import Gain
from lapa2_ext.control.spans import TokenSpan
from lapa2_ext.hf import masks
from lapa2_ext.ops import causal_prefill, prefill

pytestmark = pytest.mark.filterwarnings("ignore:from token")

TOKENIZER = letter_tokenizer()
CHATS = [chat("ABCD", "ab", "cd", "EF"), chat("ABCD", "abab" * 4, "c", "GHHG")]
SETTINGS = {
    "the default": {},
    "guidance": {"guidance": 1},
    "a bias": {"schedule": RuleBias()},
    "a floor": {"schedule": HeadFloor(0.9, prefill=True)},
    "both": {"spans": ["AB", Span("ab", schedule=Constant(2, prefill=True))]},
}


def all_scores(model, chats, settings):
    ours, stock = Recorder(), Recorder()
    greedy = {"max_new_tokens": 2, "do_sample": False, "eos_token_id": []}
    generate(model, TOKENIZER, chats, **settings, **greedy, logits_processor=[ours])
    inputs = TOKENIZER.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    inputs = {name: x.to(model.device) for name, x in inputs.items()}
    steered(model, TOKENIZER, **settings).generate(**inputs, **greedy, logits_processor=[stock])
    forced = [x.token_logprobs for x in score(model, TOKENIZER, chats, "abcdabcd", **settings)]
    return ours.scores.cpu(), stock.scores.cpu(), forced


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("chats", [CHATS, CHATS[1:]], ids=["padded", "one"])
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_it_gives_the_numbers_of_a_cpus_way(family, setting, chats, device, monkeypatch):
    model, calls = tiny(family, vocab_size=len(NAMES)), []
    expected, call = all_scores(model, chats, SETTINGS[setting]), causal_prefill.Inputs
    monkeypatch.setattr(masks, "_is_gpu", lambda _: True)
    monkeypatch.setattr(causal_prefill, "is_on_gpu", lambda _: True)
    monkeypatch.setattr(causal_prefill, "Inputs", lambda *x, **y: calls.append(y) or call(*x, **y))
    found = all_scores(model.to(device), chats, SETTINGS[setting])
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)
    assert calls and any(x["window"] for x in calls) == (family != "llama" and setting != "a floor")


def test_only_a_plain_or_sliding_mask_counts_as_causal():
    causal, sliding = (
        masking_utils.causal_mask_function,
        masking_utils.sliding_window_causal_mask_function,
    )
    chunked = masking_utils.chunked_causal_mask_function(8, torch.zeros(1))
    with_images = masking_utils.or_masks(causal, lambda *_: True)
    cases = (causal, None), (sliding(8), 8), (sliding(9), 8), (chunked, 8), (with_images, None)
    assert [masks._is_causal(*x) for x in cases] == [True, True, False, False, False]


def work_of(schedule, gain, monkeypatch):
    """One layer with Llama-3-8B's heads, for 16 padded chats of 1,000 tokens."""
    real = torch.arange(1000) >= torch.arange(16)[:, None]
    (source := torch.nn.Module()).register_buffer("inv_freq", torch.ones(64, device="meta"))
    column = torch.arange(128, device="meta")
    layers = Layers(32, rotations={0: Rotation(Frequencies(source, "inv_freq"), *[column] * 3)})
    table = SpanTable.of([[TokenSpan(range(1, 100), schedule, gain=gain)]] * 16, real, layers)
    kv_len = torch.full((16,), 1000, dtype=torch.int32, device="meta")
    table = with_tensors(table, lambda x: x.to("meta"))
    metadata = table.metadata(kv_len, 1000, decoding=False, in_prompt=True, end=1000)
    mask = masks.mask(
        16, 1000, 1000, attention_mask=real.to("meta"), device="meta", allow_is_causal_skip=False
    )
    q, k = (torch.empty(16, x, 1000, 128, dtype=torch.bfloat16, device="meta") for x in (32, 8))
    # On meta tensors, torch's own attention would fall apart into its arithmetic.
    monkeypatch.setattr(prefill, "scaled_dot_product_attention", lambda q, *_, **__: q.neg())
    with torch.no_grad():
        layer_attention(q, k, k, metadata, 0, mask.blocks)  # works out what all layers share
        with Work() as work:
            layer_attention(q, k, k, metadata, 0, mask.blocks)
    return work, q.nbytes


def test_the_default_adds_one_call_of_the_op_to_stock_attention(monkeypatch):
    work, size = work_of(RuleGain(), Gain(3, shift=700), monkeypatch)
    assert work.launches.count("biased_attention") == work.launches.count("neg") == 1
    # Stock attention under a mask also repeats the keys and values for each head.
    assert len(work.launches) <= 8 and work.scratch <= work.written <= 3.05 * size


def test_a_bias_on_every_query_is_one_call(monkeypatch):
    work, size = work_of(RuleBias(), None, monkeypatch)
    assert work.launches == ["biased_attention"] and work.scratch <= 1.05 * size
