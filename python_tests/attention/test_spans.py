"""Several spans, boosts and a biased prefill against the oracle, through every entry."""

import dataclasses

import pytest
import torch
from support.models import FAMILIES, Recorder, left_padded, number_tokenizer, run, tiny
from support.spans import assert_logits, expected_logits
from transformers import CompileConfig

from lapa2_ext import Constant, HeadFloor, LengthAware, ShareFloor, Span, generate, score, steer
from lapa2_ext.engine.replay import HostSyncs
from lapa2_ext.engine.runner import ModelRunner
from lapa2_ext.hf import masks
from lapa2_ext.ops import prefill, pytorch

pytestmark = pytest.mark.filterwarnings("ignore:from token", "error:lapa2_ext falls back")

TOKENIZER = number_tokenizer()
PROMPTS = [[1, *range(10, 24)], [1, *range(40, 49)]]
TEXTS = [" ".join(map(str, prompt[1:])) for prompt in PROMPTS]
HEADS, SHARE = HeadFloor(0.5, 2, prefill=True), ShareFloor(0.4, prefill=True)


def at(start, stop, schedule, boost=1.0):
    return Span(positions=(start, stop), schedule=schedule, boost=boost)


CASES = {  # the spans of each row
    "fixed": [
        [at(1, 4, Constant(2, prefill=True)), at(3, 7, LengthAware(1), -1.5)],
        [at(2, 5, LengthAware(0.7, prefill=True), 2)],
    ],
    "one floor": [
        [at(2, 5, SHARE, 1.5), at(4, 8, Constant(1, prefill=True))],
        [at(1, 3, HEADS, -2)],
    ],
    "disjoint floors": [
        [at(1, 3, HEADS, 2), at(3, 4, SHARE), at(6, 9, HeadFloor()), at(0, 7, Constant(-1))],
        [at(5, 8, Constant(1, prefill=True)), at(4, 6, SHARE, 0.5)],
    ],
    "overlapping floors": [[at(1, 5, HEADS), at(3, 8, SHARE)], []],
    "floors of both signs": [[at(1, 3, SHARE), at(5, 8, HEADS, -1)]] * 2,
    "eight": [
        [at(i, i + 1, HEADS, 0.2 * i) for i in range(1, 9)],
        [at(i, i + 3, Constant(i - 3.5, prefill=bool(i % 2))) for i in range(8)],
    ],
}
MODES = {
    "dynamic cache": {},
    "static cache": {"cache_implementation": "static"},
    "no cache": {"use_cache": False},
    "chunks of 1": {"prefill_chunk_size": 1},
    "chunks of 4": {"prefill_chunk_size": 4},
    "static chunks": {"prefill_chunk_size": 4, "cache_implementation": "static"},
    "weights": {"output_attentions": True},
}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request):
    return tiny(request.param)


def assert_steer_follows(model, spans, prompts=PROMPTS, **options):
    with steer(model, spans=spans):
        out = run(model, left_padded(prompts), steps=5, **options)
    for row, prompt in enumerate(prompts):
        logits = torch.stack(out.logits)[:, row]
        assert_logits(model, logits, prompt, out.sequences[row, -5:].tolist(), spans[row])


def assert_generate_and_score_follow(model, spans, **options):
    seen = Recorder()
    options |= {"max_new_tokens": 5, "num_return_sequences": 2, "logits_processor": [seen]}
    results = generate(model, TOKENIZER, TEXTS, spans=spans, seed=0, suppress_tokens=[1], **options)
    for sample, result in enumerate(results):
        prompt, own = PROMPTS[sample // 2], spans[sample // 2]
        expected = expected_logits(model, prompt, result.token_ids, own)
        torch.testing.assert_close(seen.scores[sample, :, 2:], expected[:, 2:], atol=1e-4, rtol=0)
    texts = ["7 8 9 7", "60 61 62 63 64 65 66"]
    for row, found in enumerate(score(model, TOKENIZER, TEXTS, texts, spans=spans)):
        new = [*map(int, texts[row].split())]
        logprobs = expected_logits(model, PROMPTS[row], new, spans[row]).log_softmax(1)
        assert found.token_logprobs == pytest.approx(
            logprobs[range(len(new)), new].tolist(), abs=1e-4
        )


@pytest.mark.parametrize("case", CASES)
def test_every_way_of_decoding(model, case):
    assert_generate_and_score_follow(model, CASES[case])
    for mode in MODES.values():
        assert_steer_follows(model, CASES[case], **mode)
    for mode in ({}, MODES["weights"]):  # an unpadded row comes with no mask
        assert_steer_follows(model, CASES[case][:1], PROMPTS[:1], **mode)


@pytest.mark.parametrize("case", ["fixed", "disjoint floors", "overlapping floors"])
def test_masks_in_blocks(model, case, monkeypatch):
    for module in (prefill, masks):
        monkeypatch.setattr(module, "BLOCK_ELEMENTS", 8)
    for name in ("_FLASH_QUERIES", "_EXPLICIT_QUERIES"):
        monkeypatch.setattr(prefill, name, 3)
    assert_generate_and_score_follow(model, CASES[case])
    for mode in MODES.values():
        assert_steer_follows(model, CASES[case], **mode)


def test_beams_and_drafts(model):
    spans = CASES["disjoint floors"]
    assert_steer_follows(model, spans[:1], [[1, *[11, 12, 13] * 3]], prompt_lookup_num_tokens=3)
    with steer(model, spans=spans):
        out = run(model, left_padded(PROMPTS), 5, num_beams=3, length_penalty=0, output_scores=True)
    for row, found in enumerate(out.sequences_scores):
        new = out.sequences[row, -5:].tolist()
        logprobs = expected_logits(model, PROMPTS[row], new, spans[row]).log_softmax(1)
        assert found.item() == pytest.approx(logprobs[range(5), new].sum().item(), abs=2e-4)


@pytest.mark.parametrize("schedule", [Constant(2), LengthAware(1), HeadFloor(), ShareFloor(0.5)])
def test_only_prefill_steers_the_first_token(schedule):
    model, early = tiny("llama"), dataclasses.replace(schedule, prefill=True)
    plain, late, biased = (
        score(model, TOKENIZER, TEXTS[0], "7", spans=[Span("11 12", x)], boost=boost)[0].logprob
        for x, boost in ((early, 0), (schedule, 1), (early, 1))
    )
    assert late == pytest.approx(plain, abs=1e-5) and abs(biased - plain) > 1e-2


def test_the_calls_boost_multiplies_each_spans_and_the_anchors():
    model = tiny("llama")
    spans = [Span("11 12", boost=2), Span("14", Constant(1))]
    with steer(model, TOKENIZER, spans=spans, boost=-0.5, alpha=3, anchor_alpha=1):
        out = run(model, left_padded(PROMPTS[:1]))
    own = [at(2, 4, LengthAware(3), -1), at(5, 6, Constant(-0.5)), at(6, 15, LengthAware(-0.5))]
    assert_logits(model, torch.cat(out.logits), PROMPTS[0], out.sequences[0, -10:].tolist(), own)


@pytest.mark.parametrize("case", ["eight", "overlapping floors"])
def test_a_step_runs_in_the_kernel_with_no_wait_and_as_one_graph(monkeypatch, case):
    model, syncs, step = tiny("llama"), HostSyncs(), ModelRunner.step
    torch.compiler.reset()
    config = CompileConfig(fullgraph=True, backend=lambda graph, *_, **__: graph.forward)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_generate_and_score_follow(model, CASES[case], compile_config=config)

    def watched(runner, batch):
        with syncs:
            return step(runner, batch)

    monkeypatch.setattr(ModelRunner, "step", watched)
    for name in ("attend", "attention_weights"):
        monkeypatch.setattr(pytorch, name, lambda *_: pytest.fail("PyTorch ran"))
    assert_generate_and_score_follow(model, CASES[case])
    assert syncs.found == []


def test_the_stock_loop_compiles_a_biased_prefill_in_chunks(monkeypatch):
    monkeypatch.setattr(masks, "BLOCK_ELEMENTS", 8)
    torch.compiler.reset()
    model, spans = tiny("llama"), CASES["disjoint floors"]
    config = CompileConfig(fullgraph=True, backend=lambda graph, *_, **__: graph, mode=None)
    config._compile_all_devices = True
    with steer(model, spans=spans):
        out = run(model, left_padded(PROMPTS), 5, compile_config=config, **MODES["static chunks"])
    del model._compiled_call
    new = out.sequences[0, -5:].tolist()
    assert_logits(model, torch.stack(out.logits)[:, 0], PROMPTS[0], new, spans[0])


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu(case):
    seen, spans = Recorder(), CASES[case]
    options = {"max_new_tokens": 6, "logits_processor": [seen], "spans": spans}
    for row, result in enumerate(generate(tiny("llama").cuda(), TOKENIZER, TEXTS, **options)):
        logits = seen.scores[row].cpu()
        assert_logits(tiny("llama"), logits, PROMPTS[row], result.token_ids, spans[row])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", ["fixed", "disjoint floors"])
def test_half_precision_stays_close(dtype, case):
    exact, half = (
        score(model, TOKENIZER, TEXTS, "7 8 9", spans=CASES[case])[0].token_logprobs
        for model in (tiny("llama"), tiny("llama").to(dtype))
    )
    assert half == pytest.approx(exact, abs=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"spans": [Span()]}, "needs a text or a message"),
        (lambda: {"spans": [Span("10", positions=(1, 2))]}, "or else positions"),
        (lambda: {"spans": [Span(" ")]}, "not empty"),
        (lambda: {"spans": [Span("10", 2)]}, "must be a Schedule"),
        (lambda: {"spans": [Span("10", message="last")]}, "a message's number"),
        (lambda: {"spans": [Span("10", message=0)]}, "which has 0 messages"),
        (lambda: {"spans": [Span(positions=(3, 3))]}, "start < stop"),
        (lambda: {"spans": [Span(positions=(3, 12))]}, "runs past the 10 tokens of (row|prompt) 1"),
        (lambda: {"spans": ["10 11"]}, "'10 11' was not found in (row|prompt) 1"),
        (lambda: {"spans": [["10"]]}, "spans has 1 values for 2 rows"),
        (lambda: {"spans": ["10", ["40"]]}, "must be a text, a Span or an object"),
        (lambda: {"spans": [(1, 3), (1, 3)]}, "must be a text, a Span or an object"),
        (lambda: {"spans": ["10"] * 65}, "the limit is 64"),
        (lambda: {"spans": [Span("10", boost=float("nan"))]}, "boost must be a finite"),
        (lambda: {"spans": ["10"], "boost": "2"}, "boost must be a finite"),
        (lambda: {"spans": ["10"], "schedule": Constant(1, prefill="no")}, "True or False"),
    ],
)
def test_bad_spans_are_named(options, message):
    model = tiny("llama")
    with pytest.raises((ValueError, TypeError), match=message):
        generate(model, TOKENIZER, TEXTS, max_new_tokens=1, **options())
    with (
        pytest.raises((ValueError, TypeError), match=message),
        steer(model, TOKENIZER, **options()),
    ):
        run(model, left_padded(PROMPTS))
