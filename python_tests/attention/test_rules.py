"""`RuleBias`, calibrated heads and guidance against the oracle, through every entry."""

import functools

import pytest
import torch
from support.chats import NAMES, chat, chat_ids, letter_tokenizer
from support.models import FAMILIES, Recorder, left_padded, run, tiny
from support.rules import HISTORY, QUESTION, RULE, expected_log_p, random_heads
from transformers import CompileConfig

from lapa2_ext import HeadFloor, Span, generate, score, steer, steered
from lapa2_ext.control.schedules import RuleBias
from lapa2_ext.engine.replay import HostSyncs
from lapa2_ext.engine.runner import ModelRunner

pytestmark = pytest.mark.filterwarnings("ignore:from token", "error:lapa2_ext falls back")

TOKENIZER, STEPS = letter_tokenizer(), 4
CHATS = [chat("AB", "CD", "EF", "GH"), chat("ACCB", "GGGH")]
PROMPTS = [chat_ids(TOKENIZER, messages) for messages in CHATS]
SETTINGS = {  # each row's boost and guidance, and whether there are heads
    "uncalibrated": ([1, 2], [0, 0], False),
    "heads": ([1, 0.5], [0, 0], True),
    "guidance alone": ([0, 0], [2, 1], False),
    "all": ([1.5, 1], [0, 1.5], True),
}


def letters_model(family):
    return tiny(family, vocab_size=len(NAMES))


def between(prompt, first, last):
    return prompt.index(NAMES.index(first)), prompt.index(NAMES.index(last)) + 1


def expect(model, weights, boosts, guidances, log_p, row, new):
    prompt, boost = PROMPTS[row], boosts[row]
    parts = [("AB", RULE), ("GH", QUESTION), ("CF", HISTORY)][: 3 - row]
    spans = [(*between(prompt, *letters), role, boost) for letters, role in parts]
    expected = expected_log_p(model, prompt, new, spans, weights, guidances[row])
    expected = expected if log_p.dim() == 2 else expected[range(len(new)), new]
    torch.testing.assert_close(log_p, expected, atol=2e-4, rtol=0)


def prepared(family, setting, tmp_path):
    model, (boosts, guidances, has_heads) = letters_model(family), SETTINGS[setting]
    path = tmp_path / "heads" if has_heads else None
    weights = path and random_heads(model, path)
    keywords = {"boost": boosts, "guidance": guidances, "heads": path, "schedule": RuleBias()}
    return model, keywords, functools.partial(expect, model, weights, boosts, guidances)


def check_stock(out, check):
    for row, logits in enumerate(torch.stack(out.logits, dim=1)):
        check(logits.log_softmax(1), row, out.sequences[row, -STEPS:].tolist())


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("family", FAMILIES)
def test_generate_and_steer(family, setting, tmp_path):
    (model, keywords, check), seen = prepared(family, setting, tmp_path), Recorder()
    options = {"max_new_tokens": STEPS, "logits_processor": [seen], "eos_token_id": []}
    results = generate(model, TOKENIZER, CHATS, seed=0, **keywords, **options)
    for row, result in enumerate(results):
        check(seen.scores[row].log_softmax(1), row, result.token_ids)
    with steer(model, TOKENIZER, **keywords):
        out = run(model, left_padded(PROMPTS), STEPS)
    check_stock(out, check)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_score(family, setting, tmp_path):
    (model, keywords, check), replies = prepared(family, setting, tmp_path), ["xy", "hello"]
    for row, found in enumerate(score(model, TOKENIZER, CHATS, replies, **keywords)):
        check(torch.tensor(found.token_logprobs), row, found.token_ids)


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
def test_steered_in_each_mode(family, options, tmp_path):
    model, keywords, check = prepared(family, "all", tmp_path)
    bot = steered(model, TOKENIZER, **keywords)
    check_stock(run(bot, left_padded(PROMPTS), STEPS, **options), check)


def test_beams_are_scored_as_the_oracle_scores_them(tmp_path):
    model = letters_model("llama")
    weights = random_heads(model, tmp_path / "heads")
    with steer(model, TOKENIZER, heads=tmp_path / "heads", guidance=1):
        options = {"num_beams": 3, "length_penalty": 0, "output_scores": True}
        out = run(model, left_padded(PROMPTS[1:]), STEPS, **options)
    new, prompt = out.sequences[0, -STEPS:].tolist(), PROMPTS[1]
    spans = [(*between(prompt, *"AB"), RULE, 1), (*between(prompt, *"GH"), QUESTION, 1)]
    expected = expected_log_p(model, prompt, new, spans, weights, 1)[range(STEPS), new].sum()
    assert out.sequences_scores.item() == pytest.approx(expected.item(), abs=1e-3)


def test_a_named_span_has_heads_and_a_suppressed_one_none(tmp_path):
    model, prompt = letters_model("llama"), PROMPTS[1]
    weights = random_heads(model, tmp_path / "heads")
    rule, question = between(prompt, *"AB"), between(prompt, *"GH")
    for boost, own, spans in (
        (2, weights, [(*rule, RULE, 2), (*question, QUESTION, 2)]),
        (-1, None, [(*rule, RULE, -1)]),
    ):
        keywords = {"spans": [Span("ACCB", boost=boost)], "heads": tmp_path / "heads"}
        (found,) = score(model, TOKENIZER, CHATS[1:], "abc", **keywords)
        expected = expected_log_p(model, prompt, found.token_ids, spans, own)
        expected = expected[range(3), found.token_ids].tolist()
        assert found.token_logprobs == pytest.approx(expected, abs=2e-4)


def test_a_step_is_one_pass_with_no_wait_for_the_device(monkeypatch, tmp_path):
    model, keywords, _ = prepared("llama", "all", tmp_path)
    syncs, step, passes = HostSyncs(), ModelRunner.step, []
    model.model.register_forward_pre_hook(lambda *_: passes.append(1))

    def watched(runner, batch):
        with syncs:
            return step(runner, batch)

    monkeypatch.setattr(ModelRunner, "step", watched)
    generate(model, TOKENIZER, CHATS, min_new_tokens=5, max_new_tokens=5, **keywords)
    assert (len(passes), syncs.found) == (2 + 4, [])  # the prefill has a pass for guidance


def test_the_step_compiles_whole(tmp_path):
    model, keywords, _ = prepared("llama", "all", tmp_path)
    write = functools.partial(generate, model, TOKENIZER, CHATS, seed=0, max_new_tokens=4)
    torch.compiler.reset()
    compiled = write(compile_config=CompileConfig(fullgraph=True, backend="eager"), **keywords)
    assert compiled == write(**keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"guidance": -1}, "guidance"),
        ({"guidance": float("nan")}, "guidance"),
        ({"heads": 3}, "heads must be the path"),
        ({"heads": "absent"}, "absent"),
        ({"heads": "heads", "schedule": HeadFloor()}, "heads bring a schedule"),
        ({"heads": "other"}, "their weights differ"),
        ({"heads": "deeper"}, "their layers or heads differ"),
    ],
)
def test_bad_settings_are_named(keywords, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = letters_model("llama")
    random_heads(model, tmp_path / "heads")
    random_heads(tiny("llama", seed=1), tmp_path / "other")
    random_heads(tiny("llama", num_hidden_layers=3), tmp_path / "deeper")
    with pytest.raises((ValueError, OSError), match=message):
        generate(model, TOKENIZER, CHATS, max_new_tokens=2, **keywords)
