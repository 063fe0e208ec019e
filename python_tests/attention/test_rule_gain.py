"""The default for rules against the eager oracle, through every entry."""

import functools
import math

import pytest
import torch
import transformers
from support.chats import NAMES, TEMPLATES, chat, chat_ids, letter_tokenizer
from support.models import FAMILIES, Recorder, left_padded, run, tiny
from support.rules import Chat, default_log_p, layout_of
from support.spans import expected_logits
from transformers import CompileConfig

from lapa2_ext import HeadFloor, RuleGain, Span, generate, score, steer, steered
from lapa2_ext.attention.rotation import frequencies_in
from lapa2_ext.control.schedules import RuleBias
from lapa2_ext.engine.replay import HostSyncs
from lapa2_ext.engine.runner import ModelRunner
from lapa2_ext.hf.tables import rotations_of

pytestmark = pytest.mark.filterwarnings(
    "ignore:from token", "error:lapa2_ext falls back", "error:the rotary encoding"
)

TOKENIZER, STEPS, BOOSTS = letter_tokenizer(), 4, [1, 2, 0.5]
CHATS = [chat("AB", "CD", "EF", "GH"), chat("AxxB", "GyH"), chat("AxB", "C", "y", "z", "F", "GH")]
PROMPTS = [chat_ids(TOKENIZER, messages) for messages in CHATS]
OPTIONS = {"max_new_tokens": STEPS, "eos_token_id": [], "seed": 0}


def model_of(family, **changes):
    """Its last layer takes no shift, and its windows let some queries see the rule."""
    if kinds := FAMILIES[family].get("layer_types"):
        changes["layer_types"] = kinds * 2
    if "sliding_window" in FAMILIES[family]:
        changes["sliding_window"] = 42
    sizes = {"vocab_size": len(NAMES), "num_hidden_layers": 4, "max_position_embeddings": 512}
    return tiny(family, **sizes | changes)


def expect(model, prompt, layout, log_p, new):
    expected = default_log_p(model, prompt, new, layout)
    expected = expected if log_p.dim() == 2 else expected[range(len(new)), new]
    torch.testing.assert_close(log_p, expected, atol=2e-4, rtol=0)


def check_generate(model, chats, layouts, **keywords):
    seen = Recorder()
    results = generate(model, TOKENIZER, chats, logits_processor=[seen], **OPTIONS, **keywords)
    for messages, layout, scores, result in zip(chats, layouts, seen.scores, results, strict=True):
        if layout is not None:
            prompt = chat_ids(TOKENIZER, messages)
            expect(model, prompt, layout, scores.log_softmax(1), result.token_ids)
    return seen.scores, results


def check_stock(model, out):
    for row, logits in enumerate(torch.stack(out.logits, dim=1)):
        layout, new = layout_of(PROMPTS[row], BOOSTS[row]), out.sequences[row, -STEPS:].tolist()
        expect(model, PROMPTS[row], layout, logits.log_softmax(1), new)


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_steer_and_score(family):
    model, layouts = model_of(family), [*map(layout_of, PROMPTS, BOOSTS)]
    check_generate(model, CHATS, layouts, boost=BOOSTS)
    with steer(model, TOKENIZER, boost=BOOSTS):
        out = run(model, left_padded(PROMPTS), STEPS)
    check_stock(model, out)
    found = score(model, TOKENIZER, CHATS, ["xy", "hello", "z"], boost=BOOSTS, schedule=RuleGain())
    for prompt, layout, own in zip(PROMPTS, layouts, found, strict=True):
        expect(model, prompt, layout, torch.tensor(own.token_logprobs), own.token_ids)


@pytest.mark.parametrize(
    "options",
    [
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"prefill_chunk_size": 5},
        {"output_attentions": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_steered_in_each_mode(family, options):
    bot = steered(model := model_of(family), TOKENIZER, boost=BOOSTS)
    check_stock(model, run(bot, left_padded(PROMPTS), STEPS, **options))


def test_drafts_are_verified_under_it():
    model, inputs = model_of("llama"), left_padded(PROMPTS[:1])
    with steer(model, TOKENIZER):
        out = run(model, inputs, STEPS, assistant_model=model_of("llama"))
    check_stock(model, out)


def test_chats_that_share_their_earlier_turns_read_them_once():
    model, widths = model_of("llama"), []
    chats = [chat("AB", "C" + "x" * 60, "F", question) for question in ("GH", "GyyH")]
    layouts = [layout_of(chat_ids(TOKENIZER, x), 1) for x in chats]
    check_generate(model, chats, layouts)
    with model.model.embed_tokens.register_forward_pre_hook(lambda _, x: widths.append(x[0].shape)):
        generate(model, TOKENIZER, chats, **OPTIONS)
    ids = chat_ids(TOKENIZER, chats[1])
    assert widths[1] == (1, len(ids) - ids.index(NAMES.index("G")) - 1)


def test_a_long_question_is_steered_only_at_its_end():
    chats = [chat("AB", "C", "F", "G" + "xy" * 150 + "H")]
    check_generate(model_of("llama"), chats, [layout_of(chat_ids(TOKENIZER, chats[0]), 1)])


def test_a_named_span_in_the_question_leaves_the_earlier_turns_alone():
    messages = chat("AB", "CD", "EF", "GXYH")
    first = chat_ids(TOKENIZER, messages).index(NAMES.index("X"))
    check_generate(
        model_of("llama"),
        [messages],
        [Chat([range(first, first + 2)], is_passage=True)],
        spans=["XY"],
    )


def test_it_shares_a_batch_with_a_closed_loop():
    model, floor = model_of("llama"), HeadFloor(0.8, prefill=True)
    span = Span(positions=(8, 11), schedule=floor)
    layouts = [layout_of(PROMPTS[0], 1), None]
    scores, results = check_generate(model, CHATS[:2], layouts, spans=[None, [span]])
    expected = expected_logits(model, PROMPTS[1], results[1].token_ids, [span])
    torch.testing.assert_close(scores[1], expected, atol=2e-4, rtol=0)


def test_a_negative_boost_lowers_the_attention():
    found = functools.partial(score, model_of("llama"), TOKENIZER, CHATS, "abc")
    assert found(boost=-1) == found(boost=-1, schedule=RuleBias()) != found(boost=0)


def test_only_the_named_layers_are_steered():
    found = functools.partial(score, model_of("llama"), TOKENIZER, CHATS[0], "abc")
    logprobs = [found(**x)[0].logprob for x in ({}, {"layers": range(4)}, {"layers": [1]})]
    assert logprobs[0] == logprobs[1] != pytest.approx(logprobs[2], abs=1e-3)
    assert logprobs[2] != pytest.approx(found(boost=0)[0].logprob, abs=1e-3)


def test_guidance_in_one_pass_equals_that_in_two():
    model, keywords = model_of("llama"), {"boost": BOOSTS, "guidance": 1.5}
    scores, results = check_generate(model, CHATS, [None] * 3, suppress_tokens=[], **keywords)
    for row, result in enumerate(results):
        forced = iter(result.token_ids)
        with steer(model, TOKENIZER, boost=BOOSTS[row], guidance=1.5):
            only = {"prefix_allowed_tokens_fn": lambda *_, forced=forced: [next(forced)]}
            out = run(model, left_padded([PROMPTS[row]]), STEPS, **only)
        torch.testing.assert_close(torch.cat(out.logits), scores[row], atol=2e-4, rtol=0)


def test_a_step_has_no_wait_for_the_device_and_compiles_whole(monkeypatch):
    write = functools.partial(generate, model_of("llama"), TOKENIZER, CHATS, **OPTIONS)
    torch.compiler.reset()
    compiled = write(compile_config=CompileConfig(fullgraph=True, backend="eager"))
    syncs, step = HostSyncs(), ModelRunner.step

    def watched(runner, batch):
        with syncs:
            return step(runner, batch)

    monkeypatch.setattr(ModelRunner, "step", watched)
    assert (write(), syncs.found) == (compiled, [])


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32},
    ],
    ids=str,
)
def test_scaled_frequencies(rope):
    model = model_of("llama", rope_parameters=rope | {"rope_theta": 100.0})
    check_generate(model, CHATS[:1], [layout_of(PROMPTS[0], 1)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_rotation_is_found_in_16_bits(dtype):
    model = model_of("gemma3_text")
    exact = rotations_of(model)
    rough = rotations_of(model_of("gemma3_text").to(dtype))
    assert exact[0] is exact[2] is not exact[1]
    for one, other in zip(exact.values(), rough.values(), strict=True):
        assert one.frequencies.name == other.frequencies.name
        assert torch.equal(one.partner, other.partner) and torch.equal(one.sign, other.sign)


def test_an_encoding_that_is_no_rotation_is_reported():
    model = model_of("llama")
    model.model.rotary_emb.register_forward_hook(lambda _, args, out: (out[0], 3 * out[1]))
    with pytest.warns(UserWarning, match=r"layers \[0, 1, 2, 3\] of LlamaForCausalLM is no plain"):
        generate(model, TOKENIZER, CHATS, **OPTIONS)


def test_the_first_token_is_left_alone_with_tools_and_on_a_first_turn():
    model, tokenizer = model_of("llama"), letter_tokenizer(TEMPLATES["tools after"])
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]

    def is_steered(messages, **options):
        found = score(model, tokenizer, [messages] * 2, "xy", boost=[0, 1], **options)
        pairs = zip(*(x.token_logprobs for x in found), strict=True)
        return [abs(plain - ours) > 1e-4 for plain, ours in pairs]

    assert is_steered(CHATS[0], tools=tools) == [False, True]
    assert is_steered(CHATS[1]) == [False, True]
    assert is_steered(chat("parameters", "CD", "EF", "parameters")) == [True, True]


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="there, both are refused")
@pytest.mark.parametrize("family", ["gptj", "codegen"])
def test_a_table_of_sines_gives_a_position_shift(family):
    model = tiny(family, vocab_size=len(NAMES), rotary_dim=4)
    shift = rotations_of(model)[0].back(torch.tensor(5.0))
    angles = torch.atan2(shift.sin, shift.cos).abs().tolist()
    assert angles == pytest.approx([2 * math.pi - 5] * 2 + [0.05] * 2 + [0] * 4, abs=1e-5)


@pytest.mark.parametrize("is_long", [False, True])
def test_vllms_longrope_reads_the_table_that_the_model_does(is_long):
    angles = torch.cat([torch.arange(20) * 0.1, torch.arange(40) * 0.01])[:, None]
    (rope := torch.nn.Module()).register_buffer(
        "long_short_cos_sin_cache", 1.2 * torch.cat([angles.cos(), angles.sin()], dim=1)
    )
    rope.use_long_rope, rope.original_max_position_embeddings = is_long, 20
    (found,) = frequencies_in(rope)
    assert float(found.angles(torch.tensor(7))) == pytest.approx(0.07 if is_long else 0.7)
