"""transformers' own loop under steering: what it returns, and that it stops copying its cache."""

import copy
import pickle

import pytest
import torch
from support.models import tiny
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache

from lapa2_ext import Constant, Span, steered
from lapa2_ext.hf.preallocation import preallocated
from lapa2_ext.ops import kernels

IDS = torch.tensor([[3, 4, 5, 6, 7, 5, 6, 7, 5, 6]])
SPANS = [Span(positions=(1, 3), schedule=Constant(1e-9))]  # steered, to no effect
SEARCHES = {
    "greedy": {},
    "beams": {"num_beams": 3},
    "drafts": {"prompt_lookup_num_tokens": 3},
}


class Work(TorchDispatchMode):
    joined = products = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.joined += func is torch.ops.aten.cat.default and out.dim() == 4 and out.shape[2] > 10
        self.products += func is torch.ops.lapa2_kernels.linear.default
        return out


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_logits_and_the_cache_are_those_of_the_stock_loop(family, search):
    window = {"sliding_window": 16} if family == "gemma2" else {}
    model = tiny(family, max_position_embeddings=256, **window)
    model.set_attn_implementation("eager")  # an older transformers' SDPA leaves out soft-capping
    options = {"max_new_tokens": 90, "min_new_tokens": 90, "do_sample": False, **SEARCHES[search]}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    ours, stock = (x.generate(IDS, **options) for x in (steered(model, spans=SPANS), model))
    torch.testing.assert_close(ours.logits, stock.logits, atol=1e-4, rtol=0)
    caches = [x.get("cache") or x["past_key_values"] for x in (ours, stock)]
    assert type(caches[0]) is type(caches[1])
    for own, expected in zip(caches[0].layers, caches[1].layers, strict=True):
        assert (type(own), vars(own).keys()) == (type(expected), vars(expected).keys())
        assert own.get_seq_length() == expected.get_seq_length()
        torch.testing.assert_close((own.keys, own.values), (expected.keys, expected.values))
        assert own.keys.is_contiguous() and own.keys.untyped_storage().nbytes() == own.keys.nbytes


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_cache_that_a_callback_copied_grows_by_itself(copied):
    cache, copies = DynamicCache(), []

    def keep(ids, scores):
        copies.append(copied(cache))
        return scores

    options = {"max_new_tokens": 4, "min_new_tokens": 4, "logits_processor": [keep]}
    steered(tiny("llama"), spans=SPANS).generate(IDS, past_key_values=cache, **options)
    before = cache.layers[0].keys.clone()
    copies[2].update(before[:, :, :5], before[:, :, :5], 0)
    assert torch.equal(cache.layers[0].keys, before)
    assert torch.equal(copies[2].layers[0].keys, before[:, :, [*range(12), *range(5)]])


def test_beams_hold_no_buffer_beside_their_cache():
    cache, spare = DynamicCache(), []

    def measure(ids, scores):
        keys = cache.layers[0].keys
        spare.append(keys.untyped_storage().nbytes() - keys.nbytes)
        return scores

    options = {"max_new_tokens": 4, "num_beams": 2, "logits_processor": [measure]}
    steered(tiny("llama"), spans=SPANS).generate(IDS, past_key_values=cache, **options)
    assert spare == [0] * 4


def test_a_compiled_layer_can_append():
    cache, new = DynamicCache(), torch.randn(1, 2, 3, 4)
    cache.update(new, new, 0)
    with preallocated(cache):
        keys, _ = torch.compile(
            lambda: cache.update(new, new, 0), fullgraph=True, backend="eager"
        )()
    assert torch.equal(keys, new.repeat(1, 1, 2, 1))


def test_a_step_copies_no_cache_and_uses_the_thin_products():
    model = tiny("llama")
    with Work() as stock:
        model.generate(IDS, max_new_tokens=9, min_new_tokens=9)
    with Work() as ours:
        steered(model, spans=SPANS).generate(IDS, max_new_tokens=9, min_new_tokens=9)
    assert (stock.joined, ours.joined) == (2 * 8 * model.config.num_hidden_layers, 0)
    assert not stock.products and (ours.products or kernels.extension().cpu == "portable")
