"""`steer` in the corners of `generate()`: other inputs, other passes, threads and refusals."""

import copy
import queue
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from support.models import assert_matches_oracle, left_padded, oracle_logits, run, tiny
from support.spans import at
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForSeq2SeqLM, CompileConfig, DynamicCache, T5Config

from lapa2_ext import steer

PROMPTS = [[1, 11, 12, 13, 14, 15, 16], [1, 21, 22, 23]]
BATCH, ONE = left_padded(PROMPTS), left_padded(PROMPTS[:1])
BOOSTS = [[(1, 3, 1.0)]] * 2


@pytest.fixture
def model():
    return tiny("llama")


def steering(model, **changes):
    return steer(model, **{"spans": at((1, 3)), "alpha": 1.0, **changes})


def test_each_decode_step_calls_the_op_in_each_layer(model):
    calls = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.append(op.name())
            return op(*args, **(kwargs or {}))

    with steering(model), Spy():
        run(model, BATCH, steps=5)
    assert calls.count("lapa2_ext::biased_attention") == 4 * 2


def test_padding_that_generate_infers(model):
    with steering(model):
        out = run(model, {"input_ids": BATCH["input_ids"]})
    assert_matches_oracle(model, out, PROMPTS, BOOSTS)


def test_padding_inside_the_span(model):
    ids = torch.tensor([[1, 21, 0, 0, 22, 23]])
    with steering(model):
        out = run(model, {"input_ids": ids, "attention_mask": (ids != 0).long()})
    assert_matches_oracle(model, out, PROMPTS[1:], BOOSTS)


def test_inputs_embeds(model):
    embeds = model.get_input_embeddings()(BATCH["input_ids"])
    with steering(model):
        out = run(model, {"inputs_embeds": embeds, "attention_mask": BATCH["attention_mask"]})
    assert_matches_oracle(model, out, PROMPTS, BOOSTS)


def cache_keyword(out):
    return "cache" if "cache" in out else "past_key_values"


def test_a_cache_that_holds_part_of_the_prompt(model):
    with torch.no_grad():
        start = model(ONE["input_ids"][:, :5], use_cache=True)
    with steering(model):
        out = run(model, ONE, **{cache_keyword(start): start[cache_keyword(start)]})
    assert_matches_oracle(model, out, PROMPTS[:1], BOOSTS)


def test_a_cache_that_evicts_tokens_is_refused(model):
    class Evicting(DynamicCache):
        def update(self, *args, **kwargs):
            keys, values = super().update(*args, **kwargs)
            return (keys, values) if args[0].shape[2] > 1 else (keys[:, :, 1:], values[:, :, 1:])

    keyword = cache_keyword(run(model, ONE, steps=1))
    with steering(model), pytest.raises(RuntimeError, match="evicts or compresses"):
        run(model, ONE, **{keyword: Evicting()})


def test_a_compiled_static_step_is_one_graph_that_is_compiled_once(model):
    graphs = []
    config = CompileConfig(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None
    )
    config._compile_all_devices = True
    with steering(model):
        out = run(model, BATCH, cache_implementation="static", compile_config=config)
    del model._compiled_call
    assert_matches_oracle(model, out, PROMPTS, BOOSTS)
    assert len(graphs) == 1
    assert "lapa2_ext.biased_attention" in graphs[0].code


def test_the_guidance_branch_gets_no_bias(model):
    negative = [
        1,
        31,
        32,
        33,
        34,
        35,
        36,
    ]  # as long as the prompt, so length cannot tell them apart
    with steering(model):
        out = run(
            model,
            ONE,
            guidance_scale=2.0,
            negative_prompt_ids=torch.tensor([negative]),
            output_scores=True,
        )
    new = out.sequences[0, 7:].tolist()
    steered = oracle_logits(model, PROMPTS[0], new, BOOSTS[0]).log_softmax(-1)
    plain = oracle_logits(model, negative, new, []).log_softmax(-1)
    torch.testing.assert_close(torch.cat(out.scores), 2 * steered - plain, atol=2e-4, rtol=0)


def test_a_model_may_draft_for_itself(model):
    with steering(model):
        out = run(model, ONE, assistant_model=model)
    assert_matches_oracle(model, out, PROMPTS[:1], BOOSTS)


def test_a_model_that_shares_the_config_stays_unbiased(model):
    twin = type(model)(model.config).eval()
    stock, during = run(twin, BATCH, steps=3), []

    def run_the_twin(ids, scores):
        during.append(run(twin, BATCH, steps=3))
        return scores

    with steering(model):
        run(model, ONE, steps=2, logits_processor=[run_the_twin])
    torch.testing.assert_close(during[-1].logits, stock.logits)


def snapshot(model):
    return set(vars(model)), model.config._attn_implementation, len(model._forward_pre_hooks)


def test_the_model_is_restored_also_after_an_exception(model):
    stock, before = run(model, BATCH), snapshot(model)

    def interrupt(ids, scores):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), steering(model):
        run(model, BATCH, logits_processor=[interrupt])
    assert snapshot(model) == before
    torch.testing.assert_close(run(model, BATCH).logits, stock.logits, atol=0, rtol=0)


def test_alphas_in_turn(model):
    for alpha in (2, 0, 1):
        with steering(model, alpha=alpha):
            out = run(model, BATCH)
        assert_matches_oracle(model, out, PROMPTS, [[(1, 3, alpha)]] * 2)


class Streamer:
    def __init__(self):
        self.tokens = queue.Queue()

    def put(self, ids):
        self.tokens.put(ids.flatten().tolist())

    def end(self):
        self.tokens.put(None)

    def read(self):
        return [token for ids in iter(lambda: self.tokens.get(timeout=60), None) for token in ids]


def test_a_streaming_thread_stays_steered_after_the_block_ends(model):
    streamer, before = Streamer(), snapshot(model)
    with steering(model):
        expected = run(model, ONE).sequences[0].tolist()
        thread = threading.Thread(
            target=model.generate, kwargs={**ONE, "max_new_tokens": 10, "streamer": streamer}
        )
    thread.start()
    assert streamer.read() == expected
    thread.join()
    assert snapshot(model) == before
    assert run(model, ONE).sequences[0].tolist() != expected


def test_an_error_ends_the_stream(model):
    streamer = Streamer()
    with (
        steering(model, spans=at((1, 50))),
        pytest.raises(ValueError, match="runs past the 7 tokens"),
    ):
        run(model, ONE, streamer=streamer)
    assert streamer.read() == []


def test_two_threads_in_one_block_do_not_mix(model):
    in_step = threading.Barrier(2, timeout=60)

    def wait_for_the_other(ids, scores):
        in_step.wait()
        return scores

    def work(prompt):
        return run(model, left_padded([prompt]), logits_processor=[wait_for_the_other])

    with steering(model), ThreadPoolExecutor(2) as pool:
        outs = list(pool.map(work, PROMPTS))
    for prompt, out in zip(PROMPTS, outs, strict=True):
        assert_matches_oracle(model, out, [prompt], BOOSTS)


def test_a_second_block_is_refused_and_leaves_the_first_whole(model):
    with steering(model):
        with pytest.raises(RuntimeError, match="already inside"), steering(model, alpha=2):
            pass
        out = run(model, BATCH)
    assert_matches_oracle(model, out, PROMPTS, BOOSTS)


@pytest.mark.parametrize("adapter", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
def test_the_span_of_an_adapter_is_its_virtual_tokens(model, adapter):
    model = peft.get_peft_model(model, adapter(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    reference = copy.deepcopy(model)
    with steer(model, alpha=1.0, anchor=True):
        # PEFT's prompt tuning gives padding positions, so only unpadded rows equal the oracle.
        prompts = PROMPTS if adapter is peft.PrefixTuningConfig else PROMPTS[:1]
        out = run(model, left_padded(prompts))
    boosts = [[(0, 3, 1.0), (3, 3 + len(prompt), 1.0)] for prompt in prompts]
    assert_matches_oracle(reference, out, prompts, boosts, virtual=3)


def test_lora(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    reference = copy.deepcopy(model)
    with steering(model):
        out = run(model, BATCH)
    assert_matches_oracle(reference, out, PROMPTS, BOOSTS)


def test_says_when_no_steered_layer_sees_the_span(recwarn):
    warnings.simplefilter("always")
    for family, layers, warns in (
        ("mistral", None, 1),
        ("gemma3_text", [0], 1),
        ("gemma3_text", None, 0),
    ):
        model = tiny(family)
        recwarn.clear()
        with steering(model, layers=layers):
            run(model, ONE, steps=8)  # the last query is token 14, and still sees token 3
            assert not recwarn
            run(model, ONE, steps=12)
        assert sum("from token 15 on" in str(w.message) for w in recwarn) == warns


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bloom", {}),
        ("mpt", {}),
        ("gpt_neo", {"attention_types": [[["global"], 2]]}),
        ("xglm", {}),
    ],
)
def test_a_model_that_would_skip_the_bias_is_refused(family, changes):
    model = tiny(family, **changes)
    stock = run(model, BATCH)
    with pytest.raises((ValueError, RuntimeError), match="cannot be steered"), steering(model):
        run(model, BATCH)
    torch.testing.assert_close(run(model, BATCH).logits, stock.logits)


def test_an_encoder_decoder_is_refused():
    model = AutoModelForSeq2SeqLM.from_config(T5Config(d_model=8, d_ff=8, num_layers=1))
    with pytest.raises(ValueError, match="encoder-decoder"), steering(model):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token_healing": True}, "token_healing"),
        ({"custom_generate": print}, "custom_generate"),
        ({"cache_implementation": "paged"}, "paged cache"),
        ({"attention_mask": torch.ones(1, 1, 7, 7)}, "not a 4D one"),
    ],
)
def test_options_that_would_skip_the_bias_are_refused(model, options, message):
    with steering(model), pytest.raises(ValueError, match=message):
        model.generate(**ONE | options)


@pytest.mark.filterwarnings("ignore:Using the model-agnostic")
def test_passes_that_would_skip_the_bias_are_refused(model):
    looked_up_before = model.generate
    with steering(model):
        for stray in (model, looked_up_before):
            with pytest.raises(RuntimeError, match="looked up inside its block"):
                stray(**ONE)
        with pytest.raises(ValueError, match="generate_batch"):
            model.generate_batch(PROMPTS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"alpha": float("nan")}, "alpha must be a finite number"),
        ({"alpha": [1, 2, 3]}, "alpha has 3 values for 2 rows"),
        ({"spans": [{"positions": [3, 3]}]}, "start < stop"),
        ({"spans": at((1, 6))}, "runs past the 4 tokens of row 1"),
        ({"spans": at((1, 4)), "anchor": True}, "row 1 has no prompt after its span"),
        ({"spans": None}, "nothing to steer"),
        ({"spans": None, "prefix": "a"}, "needs the tokenizer"),
        ({"prefix": "a"}, "not both"),
        ({"anchor": 0.5}, "anchor must be True or False"),
        ({"layers": [2]}, "the model's 2 layers"),
        ({"layers": []}, "the model's 2 layers"),
    ],
)
def test_bad_arguments_name_their_cause(model, changes, message):
    with pytest.raises(ValueError, match=message), steering(model, **changes):
        run(model, BATCH)
