"""No prefill builds a tensor of queries times keys."""

import pytest
import torch
from support.attention import make_inputs, oracle
from support.chats import NAMES, chat, letter_tokenizer
from support.models import left_padded, number_tokenizer, run, tiny
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lapa2_ext import (
    Constant,
    HeadFloor,
    ShareFloor,
    Span,
    biased_attention,
    generate,
    score,
    steer,
)
from lapa2_ext.engine import core
from lapa2_ext.engine.replay import HostSyncs
from lapa2_ext.hf import attention, masks
from lapa2_ext.ops import prefill

LENGTH = 4096
LONG = [1, *(2 + i % 90 for i in range(LENGTH - 1))]
SPANS = [
    Span(positions=(1, 4), schedule=ShareFloor(prefill=True)),
    Span(positions=(4, 9), schedule=HeadFloor(prefill=True)),
    Span(positions=(2, 6), schedule=Constant(1, prefill=True)),
]


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for x in (x for x in tree_leaves(result) if type(x) is torch.Tensor):
            self.elements = max(self.elements, x.untyped_storage().nbytes() // x.element_size())
        return result


@pytest.mark.filterwarnings("ignore:from token")
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize("prompts", [[LONG], [LONG, LONG[:10], LONG[:20]]], ids=["one", "padded"])
def test_a_long_prefill(family, prompts):
    model = tiny(family, max_position_embeddings=2 * LENGTH)
    texts = [" ".join(map(str, prompt[1:])) for prompt in prompts]
    with torch.inference_mode(family == "mistral"), Largest() as largest:
        generate(model, number_tokenizer(), texts, spans=SPANS, max_new_tokens=1)
        score(model, number_tokenizer(), texts, "5 6", spans=SPANS)
        with steer(model, spans=SPANS):
            run(model, left_padded(prompts), steps=1)
            run(model, left_padded(prompts), steps=2, cache_implementation="static")
    assert largest.elements <= LENGTH**2 / 4


@pytest.mark.parametrize("spans", [None, SPANS[1:2]], ids=["rule", "floor"])
def test_a_padded_prefill_stalls_no_gpu(spans, monkeypatch):
    """A layer would stall on reading a tensor, and on cuDNN's plan for each block's shape."""
    model = tiny("llama", vocab_size=len(NAMES), max_position_embeddings=2 * LENGTH)
    waits, with_cudnn = [], []
    sdpa, attend = prefill.scaled_dot_product_attention, attention.layer_attention

    def watched_sdpa(*args, **options):
        with_cudnn.append(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*args, **options)

    def watched_attend(*args):
        with HostSyncs() as syncs:
            result = attend(*args)
        waits.append(bool(syncs.found))
        return result

    monkeypatch.setattr(prefill, "scaled_dot_product_attention", watched_sdpa)
    monkeypatch.setattr(attention, "layer_attention", watched_attend)
    monkeypatch.setattr(core, "_PASS_ON_CPU", 10 * LENGTH)
    chats = [chat("Ab", "ab" * count, "cd", "ef") for count in (LENGTH // 4, 300, 5)]
    generate(model, letter_tokenizer(), chats, spans=spans, max_new_tokens=1)
    assert len(waits) > 1 and sum(waits) <= bool(spans)  # a floor finds its keys once a pass
    assert with_cudnn and not any(with_cudnn) and torch.backends.cuda.cudnn_sdp_enabled()


def test_the_op_with_many_queries():
    x = make_inputs(rows=1, queries=LENGTH, keys=LENGTH, size=8, per_head=True, kv_len=[LENGTH])
    with Largest() as largest:
        biased_attention(**x)
    assert largest.elements <= LENGTH**2 / 4


@pytest.mark.parametrize(
    "options",
    [
        {"keys": 40},
        {"kv_len": [70, 30], "mask": lambda row, key: key % 7 != row},
        {"softcap": 3.0, "sinks": True},
    ],
    ids=["square", "masked", "softcap and sinks"],
)
def test_the_op_with_many_queries_matches_the_oracle(options):
    x = make_inputs(queries=40, per_head=True, **options)
    out, share = biased_attention(**x, return_share=True)
    torch.testing.assert_close((out.double(), share.double()), oracle(x), atol=2e-5, rtol=0)


def test_a_model_that_computes_with_its_mask_gets_the_real_one():
    real = torch.arange(2000) >= torch.tensor([[0], [700]])
    lazy = masks.mask(2, 2000, 2000, attention_mask=real)
    expected = torch.ones(2000, 2000, dtype=torch.bool).tril() & real[:, None, None]
    assert isinstance(lazy, masks.LazyMask) and lazy.whole is None
    assert torch.equal(torch.where(lazy[..., :1500], 0.0, 1.0), ~expected[..., :1500] * 1.0)
    lazy[0, 0, 5, 0] = False
    assert not lazy.whole[0, 0, 5, 0]
