"""Schedules, in `steer` and in `generate`, against the oracle."""

import math

import pytest
import torch
from support.models import (
    FAMILIES,
    Recorder,
    left_padded,
    number_tokenizer,
    oracle_logits,
    run,
    tiny,
)
from support.spans import at
from transformers import CompileConfig

from lapa2_ext import (
    Constant,
    HeadFloor,
    LengthAware,
    PreAdd,
    Schedule,
    ShareFloor,
    generate,
    score,
    steer,
)
from lapa2_ext.engine.replay import HostSyncs
from lapa2_ext.engine.runner import ModelRunner
from lapa2_ext.ops import pytorch

pytestmark = pytest.mark.filterwarnings("ignore:from token")
TOKENIZER = number_tokenizer()
PROMPTS = [[1, 5, 6, 7, 20], [1, 5, 6, 7, 30, 31, 32, 33]]
FLOOR = ShareFloor(0.6, echo_guard=False)


def floor_rule(floor, first_layer=0):
    def rule(layer, share, _):
        wanted = (math.log(floor) - share.mean(0).log()).clamp(min=0)
        return wanted if layer >= first_layer else torch.zeros(1)

    return rule


def head_rule(layers, floor=0.3, alpha=1.3):
    def rule(layer, share, lengths):
        gain = torch.minimum(floor / share, (lengths / 3) ** alpha)
        return gain.clamp(min=1).log() * (layer in layers)

    return rule


def assert_follows(model, rule, logits, new, prompt, boosts=()):
    expected = oracle_logits(model, prompt, new, boosts, loop=(1, 4, rule))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def from_text(model, **options):
    seen = Recorder()
    options = {"prefix": "5 6 7", "max_new_tokens": 14, "seed": 0, **options}
    results = generate(model, TOKENIZER, ["20", "30 31 32 33"], logits_processor=[seen], **options)
    return list(zip(seen.scores, [result.token_ids for result in results], PROMPTS, strict=True))


MODES = {
    "dynamic cache": {},
    "static cache": {"cache_implementation": "static"},
    "no cache": {"use_cache": False},
    "chunks": {"prefill_chunk_size": 3},
    "weights": {"output_attentions": True},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_floor_in_every_way_of_decoding(family):
    model, rule = tiny(family), floor_rule(0.6)
    for row in from_text(model, schedule=FLOOR):
        assert_follows(model, rule, *row)
    for mode in MODES.values():
        with steer(model, spans=at((1, 4)), schedule=FLOOR):
            out = run(model, left_padded(PROMPTS), steps=14, **mode)
        for row, prompt in enumerate(PROMPTS):
            new = out.sequences[row, -14:].tolist()
            assert_follows(model, rule, torch.stack(out.logits)[:, row], new, prompt)


@pytest.mark.parametrize(
    ("count", "named", "biased"),
    [(1, None, [0]), (2, None, [1]), (8, None, [4, 5, 6]), (8, [0, -1], [0, 7])],
)
def test_the_default_acts_on_the_upper_middle_or_on_the_named_layers(count, named, biased):
    model, schedule = tiny("llama", num_hidden_layers=count), HeadFloor(echo_guard=False)
    for row in from_text(model, schedule=schedule, layers=named):
        assert_follows(model, head_rule(biased), *row)
    for mode in MODES.values():
        with steer(model, spans=at((1, 4)), schedule=schedule, layers=named):
            out = run(model, left_padded(PROMPTS), steps=14, **mode)
        new = out.sequences[0, -14:].tolist()
        assert_follows(model, head_rule(biased), torch.stack(out.logits)[:, 0], new, PROMPTS[0])


def test_the_floor_with_beams_and_drafts():
    model, rule = tiny("llama"), floor_rule(0.6)
    assistant = tiny("llama")
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    with steer(model, spans=at((1, 4)), schedule=FLOOR):
        drafted = run(model, left_padded(PROMPTS[:1]), assistant_model=assistant)
        beams = run(model, left_padded(PROMPTS), num_beams=3, length_penalty=0, output_scores=True)
    new = drafted.sequences[0, -10:].tolist()
    assert_follows(model, rule, torch.cat(drafted.logits), new, PROMPTS[0])
    for prompt, ids, found in zip(PROMPTS, beams.sequences, beams.sequences_scores, strict=True):
        new = ids[-10:].tolist()
        logits = oracle_logits(model, prompt, new, [], loop=(1, 4, rule))
        assert found.item() == pytest.approx(
            logits.log_softmax(-1)[range(10), new].sum().item(), abs=2e-4
        )


class Own(Schedule):
    """Both hooks, a bias for each head, and one that is negative at first."""

    def bias(self, length, size):
        return torch.ones_like(length) * size

    def feedback(self, reading):
        return reading.length / 10 - 2 * reading.share - reading.depth


def test_a_schedule_of_your_own():
    def rule(layer, share, lengths):
        raised = share * math.e**3 / (1 - share + share * math.e**3)
        return 3 + lengths / 10 - 2 * raised - layer / 2

    model = tiny("llama")
    for row in from_text(model, schedule=Own()):
        assert_follows(model, rule, *row)


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"schedule": Constant(2)}, lambda *_: torch.tensor([2.0])),
        ({"schedule": LengthAware(1.5)}, lambda _, __, lengths: 1.5 * (lengths / 3).log()),
        ({"schedule": FLOOR, "layers": [1]}, floor_rule(0.6, first_layer=1)),
    ],
)
def test_the_other_schedules(options, rule):
    model = tiny("llama")
    for row in from_text(model, **options):
        assert_follows(model, rule, *row)


@pytest.mark.parametrize(("options", "alpha"), [({"anchor": True}, 0.5), ({"anchor_alpha": 2}, 2)])
def test_the_anchor_keeps_the_papers_rule(options, alpha):
    model = tiny("llama")
    for logits, new, prompt in from_text(model, schedule=FLOOR, **options):
        assert_follows(model, floor_rule(0.6), logits, new, prompt, [(4, len(prompt), alpha)])


def test_a_row_without_alpha_gets_the_default_beside_one_with():
    model = tiny("llama")
    mixed = from_text(model, alpha=[None, 1.5], max_new_tokens=60)
    default, paper = (
        from_text(model, max_new_tokens=60, **x)
        for x in ({"schedule": HeadFloor()}, {"alpha": 1.5})
    )
    torch.testing.assert_close((mixed[0][0], mixed[1][0]), (default[0][0], paper[1][0]))
    assert not torch.allclose(default[0][0], from_text(model, alpha=0, max_new_tokens=60)[0][0])


LOOPS = pytest.mark.parametrize(
    ("schedule", "rule"),
    [(FLOOR, floor_rule(0.6)), (HeadFloor(0.5, 2, echo_guard=False), head_rule([1], 0.5, 2))],
)


@LOOPS
def test_a_floor_runs_in_the_kernel_with_no_wait_and_as_one_graph(monkeypatch, schedule, rule):
    model, syncs, step = tiny("llama"), HostSyncs(), ModelRunner.step
    torch.compiler.reset()
    config = CompileConfig(fullgraph=True, backend=lambda graph, *_, **__: graph.forward)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for row in from_text(model, schedule=schedule, compile_config=config):
            assert_follows(model, rule, *row)

    def watched(runner, batch):
        with syncs:
            return step(runner, batch)

    monkeypatch.setattr(ModelRunner, "step", watched)
    for name in ("attend", "attention_weights"):
        monkeypatch.setattr(pytorch, name, lambda *_: pytest.fail("PyTorch ran"))
    from_text(model, schedule=schedule)
    assert syncs.found == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_floor_stays_finite_in_half_precision_and_beside_finished_rows(dtype):
    model = tiny("gemma2", initializer_range=1.0).to(dtype)
    rows = from_text(model, prefix=None, method=PreAdd("5 6 7"), max_new_tokens=100)
    end = rows[0][1][3]
    rows += from_text(model, prefix=None, method=PreAdd("5 6 7"), eos_token_id=end)
    assert all(logits.isfinite().all() for logits, _, _ in rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"schedule": FLOOR, "alpha": 1}, "alpha or a schedule, not both"),
        (lambda: {"schedule": 0.1}, "must be a Schedule"),
        (lambda: {"schedule": ShareFloor(1)}, "between 0 and 1"),
        (lambda: {"schedule": HeadFloor(alpha=-1)}, "only boosts"),
        (lambda: {"schedule": Constant(math.inf)}, "finite"),
        (lambda: {"anchor_alpha": math.nan}, "anchor_alpha must be a finite"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        from_text(tiny("llama"), **options())
    with (
        pytest.raises((ValueError, TypeError), match=message),
        steer(tiny("llama"), spans=at((1, 4)), **options()),
    ):
        pass


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:the model's step runs without")
@LOOPS
def test_a_floor_replays_as_a_cuda_graph(schedule, rule):
    for logits, new, prompt in from_text(tiny("llama").cuda(), schedule=schedule):
        assert_follows(tiny("llama"), rule, logits.cpu(), new, prompt)


@pytest.mark.parametrize(
    "places",
    [
        ("cpu", "disk"),
        pytest.param((0, "cpu"), marks=pytest.mark.gpu),
        pytest.param((0, 1), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_model_spread_over_devices_is_steered_on_each(tmp_path, places):
    if 1 in places and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    (model := tiny("llama")).save_pretrained(tmp_path)
    upper = ("model.layers.1", "model.norm", "lm_head")
    parts = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", *upper)
    device_map = {part: places[part in upper] for part in parts}
    spread = type(model).from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path)
    for logits, new, prompt in from_text(spread, schedule=FLOOR):
        assert_follows(model, floor_rule(0.6), logits.cpu(), new, prompt)


def test_a_schedule_may_return_a_number():
    class Steady(Schedule):
        def bias(self, length, size):
            return 1.0

    model, options = tiny("llama"), {"prefix": "5 6"}
    one, other = (
        score(model, number_tokenizer(), "7 8", "9 10 11", schedule=x, **options)[0].logprob
        for x in (Steady(), Constant(1.0))
    )
    assert one == pytest.approx(other)
