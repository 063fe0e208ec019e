"""Every method against its formula, applied to branches that the oracle runs one at a time."""

import copy
from functools import partial

import pytest
import torch
from support import formulas
from support.models import FAMILIES, Recorder, number_tokenizer, oracle_logits, tiny
from transformers import DynamicCache

from lapa2_ext import Air, Contrastive, Method, Palette, PreAdd, PrefixTuning, Prompt, generate
from lapa2_ext.control.soft import Origin, SoftPrefix
from lapa2_ext.hf import models

TOKENIZER = number_tokenizer()
A, B, C, PROMPTS = "5 6 7", "8 9", "10 11 12 13", ["20", "30 32 33 34 35"]
pytestmark = pytest.mark.filterwarnings("ignore:from token")


def tokens(text):
    return [int(word) for word in (text or "").split()]


@torch.no_grad()
def soft(model, text, contrastive=False):
    """The keys and values of a text, so that the text is the soft prefix's oracle."""
    eager, cache = copy.deepcopy(model), DynamicCache()
    eager.set_attn_implementation("eager")
    eager(torch.tensor([[1, *tokens(text)]]), **{models.CACHE: cache})
    keys = tuple(layer.keys[0, :, 1:] for layer in cache.layers)
    values = tuple(layer.values[0, :, 1:] for layer in cache.layers)
    return SoftPrefix(text, Origin("", {}), contrastive, keys, values)


class Mean(Method):
    """A user's own, with no branch that lacks a prefix."""

    def branches(self):
        return [A, B]

    def combine(self, logits, history):
        return logits.mean(dim=0)


METHODS = {  # how to make it for a model, its branches' texts, and its formula
    "prompt": (lambda _: Prompt(A), [A], formulas.single),
    "prefix-tuning": (lambda m: PrefixTuning(soft(m, A)), [A], formulas.single),
    "contrastive": (lambda m: Contrastive(soft(m, C, True)), [C], formulas.single),
    "preadd": (lambda _: PreAdd(A, -1), [None, A], partial(formulas.preadd, strength=-1)),
    "air": (lambda _: Air(A, [B, C], 9), [None, A, B, C], partial(formulas.air, strength=9)),
    "air, soft and text": (
        lambda m: Air(soft(m, A), [B, soft(m, C)], 9),
        [None, A, B, C],
        partial(formulas.air, strength=9),
    ),
    "palette": (
        lambda _: Palette([A, B], C, weights=[1, 0.5, 2]),
        [None, A, B, C],
        partial(formulas.palette, signs=[1, 1, -1], weights=[1, 0.5, 2]),
    ),
    "own": (lambda _: Mean(), [A, B], lambda z, _: (z[0] + z[1]) / 2),
}


def run(model, name, prompts=PROMPTS, **options):
    seen = Recorder()
    options = {"max_new_tokens": 14, "seed": 0, "alpha": 1.5, **options}
    method = METHODS[name][0](model)
    results = generate(model, TOKENIZER, prompts, method=method, logits_processor=[seen], **options)
    return results, seen.scores


def assert_matches_formula(model, name, alpha, anchor):
    _, prefixes, formula = METHODS[name]
    results, scores = run(model, name, alpha=alpha, anchor=anchor, num_return_sequences=2)
    for result, actual in zip(results, scores, strict=True):
        logits = []
        for prefix in prefixes:
            ids, edge = [1, *tokens(prefix), *tokens(result.prompt)], 1 + len(tokens(prefix))
            boosts = [(1, edge, alpha)] if prefix and alpha else []
            if anchor and (prefix is None or None not in prefixes):
                boosts.append((edge, len(ids), alpha))
            logits.append(oracle_logits(model, ids, result.token_ids, boosts))
        expected = formula(torch.stack(logits).double(), result.token_ids)
        torch.testing.assert_close(actual.double(), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("anchor", [False, True])
@pytest.mark.parametrize("name", METHODS)
def test_one_batch_equals_branch_by_branch(name, anchor):
    assert_matches_formula(tiny("llama"), name, 1.5, anchor)


@pytest.mark.parametrize("name", METHODS)
def test_alpha_0_is_the_plain_method(name):
    assert_matches_formula(tiny("gpt2"), name, 0, anchor=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_soft_and_text_branches_on_every_family(family):
    assert_matches_formula(tiny(family), "air, soft and text", 1.5, anchor=True)


@pytest.mark.parametrize("name", METHODS)
def test_padded_equals_alone(name):
    model, options = tiny("gemma2"), {"do_sample": False, "repetition_penalty": 1.5}
    results, scores = run(model, name, **options)
    for row, prompt in enumerate(PROMPTS):
        (alone,), (expected,) = run(model, name, [prompt], **options)
        assert results[row] == alone
        torch.testing.assert_close(scores[row], expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(METHODS, [torch.float16, torch.bfloat16] * 4, strict=True)), ids=str
)
def test_1000_tokens_in_half_precision_give_no_nan(name, dtype):
    model = tiny("llama", max_position_embeddings=1024, num_hidden_layers=1).to(dtype)
    model.lm_head.weight.data *= 100  # so that probabilities round to 0 and to 1
    _, scores = run(model, name, ["20"], max_new_tokens=1000)
    assert scores.shape[1] == 1000 and scores.isfinite().all()


@pytest.mark.parametrize("name", METHODS)
def test_end_tokens_and_streaming(name):
    class Streamer(list):
        def put(self, ids):
            self.extend(ids.flatten().tolist())

        def end(self):
            self.append("end")

    model, streamer = tiny("llama"), Streamer()
    whole = run(model, name, ["20"])[0][0].token_ids
    (cut,), _ = run(model, name, ["20"], eos_token_id=whole[5], streamer=streamer)
    assert cut.token_ids == whole[: whole.index(whole[5])]
    shown = tokens(A) if name in ("prompt", "own") else []
    assert streamer == [1, *shown, 20, *cut.token_ids, whole[5], "end"]


def test_all_branches_and_prompts_share_each_pass():
    model, rows = tiny("llama"), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
    run(model, "air", num_return_sequences=3, max_new_tokens=3)
    assert rows == [4 * 2, 4 * 2 * 3, 4 * 2 * 3]


def test_a_soft_prefix_continues_an_empty_prompt():
    model = tiny("llama")
    (result,), (scores,) = run(model, "prefix-tuning", [""])
    expected = oracle_logits(model, [1, 5, 6, 7, 1], result.token_ids, [(1, 4, 1.5)])
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)


def test_in_a_chat_the_prefixes_are_system_messages(smollm):
    def run_chat(**options):
        options |= {"do_sample": False, "max_new_tokens": 8, "alpha": 1.5}
        return generate(*smollm, "Hello!", **options)

    sad, plain = run_chat(system="Be very sad."), run_chat(chat=True, anchor=True)
    assert run_chat(method=PreAdd("Be very sad.", strength=1), chat=True) == sad != plain
    assert run_chat(method=PreAdd("Be very sad.", strength=0), chat=True, anchor=True) == plain


def own(branches, combine=None):
    members = {"branches": lambda _: branches} | ({"combine": combine} if combine else {})
    return type("Own", (Method,), members)()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"method": PreAdd(A), "num_beams": 2}, "PreAdd cannot run, .* num_beams"),
        (lambda: {"method": own([A], lambda *_: 0), "use_cache": False}, "use_cache=False"),
        (lambda: {"method": PreAdd(A), "prefix": B}, "holds its own prefixes"),
        (lambda: {"method": PreAdd("5 " * 125)}, "exceed the model's window"),
        (lambda: {"method": "air"}, "must be a Method"),
        (lambda: {"method": PreAdd(A, float("nan"))}, "strength must be a finite number"),
        (lambda: {"method": PreAdd([A, B])}, "prefix must be a soft prefix or a text"),
        (lambda: {"method": Air(A, [])}, "at least one rival"),
        (lambda: {"method": Palette(A, B, [1])}, "1 weights for 2 prefixes"),
        (lambda: {"method": Palette(A, weights=[-1])}, "cannot be negative"),
        (lambda: {"method": PrefixTuning(A)}, "needs one soft prefix"),
        (lambda: {"method": own([A, B])}, "2 branches, but no combine"),
        (lambda: {"method": own(A)}, "must return a list"),
        (lambda: {"method": own([A, B], lambda _, z, h: z)}, r"of shape \[2, 97\], not \[2, 2,"),
        (lambda: {"system": A, "reference_layout": True}, "has no chat"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        generate(tiny("llama"), TOKENIZER, PROMPTS, max_new_tokens=4, **options())
