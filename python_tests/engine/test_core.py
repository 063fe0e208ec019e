"""Sequences that join, leave, fork and go back get the tokens that they get alone."""

import random

import pytest
import torch
from support.models import number_tokenizer, oracle_logits, tiny

from lapa2_ext import Air, Span, generate, score
from lapa2_ext.engine.engine import Engine
from lapa2_ext.engine.kv_cache import KVCache
from lapa2_ext.engine.runner import ModelRunner
from lapa2_ext.engine.sequence import Seed

pytestmark = pytest.mark.filterwarnings("ignore:from token", "error:lapa2_ext falls back")

TOKENIZER = number_tokenizer()
SPAN = Span(positions=(1, 4))


def words(ids):
    return " ".join(map(str, ids))


def started(model, prompt, **options):
    engine, (steering,) = Engine.for_call(model, TOKENIZER, 1, {"max_new_tokens": 20} | options)
    sequence = engine.sequence(engine.prepare(prompt, steering), Seed(0, 0, 0))
    engine.core.add(sequence)
    return engine.core, sequence


def finish(core):
    while core.running:
        core.step()


def tokens_read(model):
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: counts.append(x[0].numel()))
    return counts


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_any_order_of_operations_follows_the_oracle(family, seed):
    model, dice, known = tiny(family), random.Random(seed), {}
    engine = Engine(model, TOKENIZER, max_new_tokens=24, do_sample=False)
    core, stem = engine.core, [dice.randrange(2, 97) for _ in range(50)]

    def add():
        ids = stem[: dice.randrange(4, 50)] + [dice.randrange(2, 97)] * dice.randrange(3)
        alpha = dice.choice([0.5, 1.5])
        _, (steering,) = Engine.for_call(model, TOKENIZER, 1, {"spans": [SPAN], "alpha": alpha})
        sequence = engine.sequence(engine.prepare(words(ids), steering), Seed(0, 0, 0))
        known[sequence] = [1, *ids], alpha
        core.add(sequence)

    add()
    for _ in range(70):
        sequence, action = dice.choice([*known]), dice.randrange(12)
        if action < 2:
            add()
        elif action == 2 and not sequence.finish_reason:
            known[core.fork(sequence)] = known[sequence]
        elif action == 3 and sequence.tokens:
            core.truncate(sequence, dice.randrange(len(sequence.tokens)))
        elif action == 4:
            core.drop(sequence)
        elif core.running:
            core.step()
    finish(core)
    assert sum(len(sequence.tokens) == 24 for sequence in known) > 4
    for sequence, (ids, alpha) in known.items():
        if sequence.tokens:
            expected = oracle_logits(model, ids, sequence.tokens, [(1, 4, alpha)])
            chosen = expected.gather(1, torch.tensor(sequence.tokens)[:, None])[:, 0]
            torch.testing.assert_close(chosen, expected.amax(dim=1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"prefix": "5 6", "guidance": 1, "repetition_penalty": 1.5},
        {"method": Air("5 6", against="7 8 9", strength=5)},
    ],
    ids=["guidance", "branches"],
)
def test_a_sample_goes_on_as_before_after_a_cut_or_a_fork(options):
    model = tiny("llama")
    core, sequence = started(model, words(range(10, 40)), **options)
    finish(core)
    whole, counts = [*sequence.tokens], tokens_read(model)
    core.truncate(sequence, 7)
    core.step()
    assert sum(counts) <= 3  # a token for each branch or query
    same, other = core.fork(sequence), core.fork(sequence, seed=Seed(1, 0, 0))
    finish(core)
    assert sequence.tokens == same.tokens == whole
    assert other.tokens[:8] == whole[:8] and other.tokens != whole


@pytest.mark.usefixtures("no_shortcuts")
def test_a_job_computes_no_token_of_a_finished_text(monkeypatch):
    model, sizes, step = tiny("llama"), [], ModelRunner.step
    monkeypatch.setattr(
        ModelRunner, "step", lambda *x: sizes.append(x[1].inputs.shape[1]) or step(*x)
    )
    options = {"prefix": "5 6", "max_new_tokens": 30, "eos_token_id": [*range(8)], "seed": 0}
    prompts = [words(range(10, 12 + i % 7)) for i in range(40)]
    results = generate(model, TOKENIZER, prompts, batch_size=4, **options)
    assert {x.finish_reason for x in results} == {"stop", "length"}
    assert sum(sizes) == sum(min(len(x.token_ids), 29) for x in results)
    assert max(sizes) == 4 and sum(sizes) > 3 * len(sizes)
    assert results == generate(model, TOKENIZER, prompts, batch_size=1, **options)


def test_the_cache_does_not_grow_with_the_job(monkeypatch):
    sizes, reserve = [], KVCache.reserve
    monkeypatch.setattr(KVCache, "reserve", lambda x, n: reserve(x, n) or sizes.append(x.blocks))
    prompts = [words([2 + i % 90] * 30) for i in range(300)]
    generate(tiny("llama"), TOKENIZER, prompts, max_new_tokens=4, eos_token_id=[*range(30)])
    assert max(sizes) <= 1.2 * (1 + 16 * 3)


def test_score_reads_a_prompt_once_for_all_its_continuations():
    model, texts = tiny("llama"), [words([i, i + 1, i + 2]) for i in range(2, 12)]
    counts, ids = tokens_read(model), [1, *range(10, 70)]
    scores = score(model, TOKENIZER, words(ids[1:]), texts, spans=[SPAN], alpha=1)
    assert sum(counts) == 63 + 9 * 3
    for found in scores:
        expected = oracle_logits(model, ids, found.token_ids, [(1, 4, 1)]).log_softmax(dim=1)
        assert found.token_logprobs == pytest.approx(expected[range(3), found.token_ids], abs=1e-4)


@pytest.mark.parametrize("loop", [{}, {"use_cache": False}], ids=["ours", "stock"])
def test_why_a_text_ended(loop):
    def reason(**options):
        options = {"max_new_tokens": 6, "do_sample": False, **loop, **options}
        return generate(tiny("llama"), TOKENIZER, "20", prefix="5", **options)[0]

    cut = reason()
    assert cut.finish_reason == reason(max_time=0.0001).finish_reason == "length"
    first = cut.token_ids[0]
    assert reason(eos_token_id=first, max_new_tokens=1).finish_reason == "stop"
    assert reason(stopping_criteria=[lambda ids, _: ids[:, -1] == first]).finish_reason == "stop"
