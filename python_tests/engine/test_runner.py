"""The passes of `generate`: their logits, their cache, and when the stock loop runs them."""

import math

import pytest
import torch
from support.models import FAMILIES, WINDOW, Recorder, number_tokenizer, oracle_logits, tiny
from transformers import CompileConfig

from lapa2_ext import generate
from lapa2_ext.engine.replay import HostSyncs
from lapa2_ext.engine.runner import ModelRunner
from lapa2_ext.ops import attention, prepared

TOKENIZER = number_tokenizer()
PREFIX, PROMPTS = "5 6 7", ["20", "30 32 33 34 35"]
pytestmark = pytest.mark.filterwarnings("ignore:from token")


def run(model, **options):
    options = {"prefix": PREFIX, "alpha": 1.5, "max_new_tokens": 16, "seed": 0, **options}
    return generate(model, TOKENIZER, PROMPTS, **options)


def assert_matches_oracle(model, layers=None, **options):
    seen = Recorder()
    results = run(model, layers=layers, logits_processor=[seen], num_return_sequences=2, **options)
    for result, logits in zip(results, seen.scores, strict=True):
        ids = [1, *map(int, f"{PREFIX} {result.prompt}".split())]
        expected = oracle_logits(model, ids, result.token_ids, [(1, 4, 1.5)], layers=layers)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.fixture
def op_calls(monkeypatch, no_shortcuts):
    """The inputs of each call of the op."""
    calls, op = [], attention.call_op
    monkeypatch.setattr(attention, "call_op", lambda x: (calls.append(x), op(x))[1])
    return calls


def test_a_step_checks_the_ops_inputs_once_for_each_kind_of_layer(monkeypatch):
    checks, check = [], prepared.check
    monkeypatch.setattr(prepared, "check", lambda x: checks.append(check(x)))
    assert_matches_oracle(tiny("llama", num_hidden_layers=12))
    assert 0 < len(checks) <= 2 * 15  # those with floors, and those without


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_the_oracle(family, op_calls):
    assert_matches_oracle(tiny(family))
    assert len(op_calls) == 2 * 15
    assert len({x.k.data_ptr() for x in op_calls}) == 2  # one for each layer: never copied


def test_a_choice_of_layers():
    assert_matches_oracle(tiny("llama"), layers=[1])


def test_a_prompt_is_read_once_for_all_its_samples():
    model, shapes = tiny("llama"), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))
    run(model, num_return_sequences=5, max_new_tokens=3)
    assert shapes == [(2, 9), (10, 1), (10, 1)]


def test_a_finished_row_leaves_the_batch(op_calls):
    model = tiny("llama")
    first, second = run(model)
    end = next(token for token in first.token_ids[2:] if token not in second.token_ids)
    op_calls.clear()
    stopped, other = run(model, eos_token_id=end)
    count = len(stopped.token_ids)
    assert (stopped.token_ids, other) == (first.token_ids[:count], second)
    assert (stopped.finish_reason, other.finish_reason) == ("stop", "length")
    expected = [[6 + step, 10 + step][step >= count :] for step in range(15)]
    assert [x.kv_len.tolist() for x in op_calls[::2]] == expected


def test_a_sliding_window_starts_late(op_calls):
    run(tiny("mistral"))
    assert op_calls[-1].kv_start.tolist() == [20 - WINDOW, 24 - WINDOW]


def test_samples_do_not_depend_on_the_batch_size():
    model = tiny("llama")
    whole, parts = (run(model, num_return_sequences=3, batch_size=size) for size in (2, 1))
    assert whole == parts
    assert len({result.text for result in whole}) == 6


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_the_step_compiles_once_as_one_graph(family):
    graphs = []

    def backend(graph, inputs, **_):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    config = CompileConfig(fullgraph=True, backend=backend)
    assert_matches_oracle(tiny(family), compile_config=config)
    (graph,) = graphs
    assert sum("biased_attention" in str(node.target) for node in graph.graph.nodes) == 2


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "gpt_oss"])
def test_the_step_never_waits_for_the_device(family, monkeypatch):
    syncs, step = HostSyncs(), ModelRunner.step
    steps = []

    def watched(runner, batch):
        with syncs:
            steps.append(step(runner, batch))
        return steps[-1]

    monkeypatch.setattr(ModelRunner, "step", watched)
    run(tiny(family), max_new_tokens=4)
    assert (len(steps), syncs.found) == (3, [])


@pytest.mark.parametrize("wait", [bool, torch.nonzero, lambda x: x[x > 0], lambda x: x.to("meta")])
def test_the_watch_sees_a_wait(wait):
    with HostSyncs() as syncs:
        wait(torch.ones(1))
    assert syncs.found


@pytest.mark.parametrize(
    "options",
    [{"cache_implementation": "dynamic"}, {"use_cache": False}, {"prefill_chunk_size": 3}],
    ids=str,
)
def test_the_stock_loop_serves_the_options_that_need_it(options, monkeypatch):
    monkeypatch.setattr(ModelRunner, "prefill", lambda *_: pytest.fail("our loop ran"))
    assert_matches_oracle(tiny("llama"), **options)


@pytest.mark.parametrize("do_sample", [False, True])
def test_nan_is_an_error_and_not_a_text(do_sample):
    model = tiny("llama")
    model.lm_head.weight.data[3] = math.nan
    with pytest.raises(RuntimeError, match="scores are NaN"):
        run(model, do_sample=do_sample)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}], ids=["ours", "stock"])
def test_a_streamer_gets_the_prompt_each_token_and_one_end(options):
    class Streamer(list):
        def put(self, ids):
            self.append(ids.tolist())

        def end(self):
            self.append("end")

    streamer = Streamer()
    (result,) = generate(
        tiny("llama"),
        TOKENIZER,
        "20",
        prefix=PREFIX,
        max_new_tokens=3,
        streamer=streamer,
        **options,
    )
    assert streamer == [[[1, 5, 6, 7, 20]], *([token] for token in result.token_ids), "end"]
