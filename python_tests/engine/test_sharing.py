"""Prefixes that `generate` reads and stores once, and the launches of its step."""

import pytest
import torch
from support import rules
from support.chats import NAMES, chat, chat_ids, letter_tokenizer
from support.models import FAMILIES, Recorder, number_tokenizer, tiny
from support.spans import assert_logits
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CompileConfig

from lapa2_ext import Constant, HeadFloor, LengthAware, ShareFloor, Span, generate
from lapa2_ext.hf import attention as hf_attention
from lapa2_ext.ops import attention

pytestmark = pytest.mark.filterwarnings("ignore:from token", "error:lapa2_ext falls back")

TOKENIZER = number_tokenizer()
COMMON = [1, *range(10, 90)]  # five blocks, and one token
ROWS = [[*COMMON, 3], [*COMMON, *range(20, 41)], [*COMMON, 4, 5]]
EARLY = Span(positions=(2, 9), schedule=LengthAware(1.0, prefill=True))
ACROSS = Span(positions=(70, 82), schedule=HeadFloor(0.6, prefill=True))


@pytest.fixture
def op_calls(monkeypatch, no_shortcuts):
    calls, op = [], attention.call_op
    monkeypatch.setattr(attention, "call_op", lambda x: (calls.append(x), op(x))[1])
    return calls


def check(model, rows, spans, samples=1, **options):
    """Against the oracle. Returns the shapes of the passes that read prompts."""
    seen, shapes = Recorder(), []
    embedding = model.get_input_embeddings()
    hook = embedding.register_forward_pre_hook(
        lambda _, x: shapes.append(tuple(x[0].shape)) if x[0].shape[1] > 1 else None
    )
    prompts = [" ".join(map(str, row[1:])) for row in rows]
    options |= {"num_return_sequences": samples, "logits_processor": [seen], "seed": 0}
    results = generate(model, TOKENIZER, prompts, spans=spans, max_new_tokens=18, **options)
    hook.remove()
    for i, (result, logits) in enumerate(zip(results, seen.scores, strict=True)):
        assert_logits(model, logits, rows[i // samples], result.token_ids, spans[i // samples])
    return shapes


@pytest.mark.parametrize("family", FAMILIES)
def test_a_common_prefix_and_samples(family, op_calls):
    model = tiny(family)
    shapes = check(model, ROWS, [[EARLY, ACROSS]] * 3, samples=2)
    assert shapes == [(1, 82), (2, 21)]
    x, slides = op_calls[-1], getattr(model.config, "sliding_window", None)
    assert (x.shared_prefix, x.shared_rows) == ((0, None) if slides else (80, 6))
    assert len(x.block_table.unique()) == 1 + 5 + 4 * 2 + 1 + 2 * 2  # each block is stored once


def test_rows_of_one_length_share_under_a_sliding_window():
    rows = [[*COMMON, 3, 4], [*COMMON, 5, 6]]
    assert check(tiny("gemma2"), rows, [[EARLY, ACROSS]] * 2) == [(1, 83), (1, 2)]


@pytest.mark.parametrize(
    ("spans", "common"),
    [
        ([Span(positions=(60, 70), schedule=Constant(2, prefill=True))], 70),
        ([Span(positions=(2, 9), schedule=Constant(2))], 81),  # it leaves the prompt alone
        ([Span(positions=(2, 9), schedule=ShareFloor(0.5))], 81),
        ([EARLY], 0),  # twice in one row, and once in the other
    ],
)
def test_sharing_ends_where_the_biases_differ(spans, common):
    shapes = check(tiny("llama"), ROWS[:2], [[EARLY], [EARLY, *spans]])
    assert shapes == ([(1, 82), (1, 102 - common)] if common else [(2, 102)])


def test_an_equal_prompt_reads_only_its_last_token():
    assert check(tiny("llama"), [COMMON[:80]] * 2, [[EARLY]] * 2) == [(1, 80)]


def test_a_model_that_computes_with_its_cache_shares_nothing(op_calls):
    sizes = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    model, seen = tiny("diffllama", **sizes), [Recorder(), Recorder()]
    prompts = [" ".join(map(str, row[1:])) for row in ROWS]
    for recorder, options in zip(seen, ({}, {"cache_implementation": "dynamic"}), strict=True):
        options |= {"max_new_tokens": 4, "do_sample": False, "logits_processor": [recorder]}
        generate(model, TOKENIZER, prompts, spans=[EARLY], **options)
    torch.testing.assert_close(seen[0].scores, seen[1].scores, atol=1e-4, rtol=0)
    assert op_calls and all(x.block_table is None for x in op_calls)


def test_a_paged_step_compiles_once():
    graphs = []
    config = CompileConfig(
        fullgraph=True, backend=lambda g, *_, **__: graphs.append(g) or g.forward
    )
    torch.compiler.reset()
    check(tiny("llama"), ROWS, [[EARLY, ACROSS]] * 3, compile_config=config)
    assert len(graphs) == 1


@pytest.mark.parametrize("guidance", [0, 1.5])
def test_chats_with_one_system_message_and_calibrated_heads(guidance, op_calls, tmp_path):
    model, tokenizer, seen = tiny("llama", vocab_size=len(NAMES)), letter_tokenizer(), Recorder()
    weights = rules.random_heads(model, tmp_path / "heads")
    chats = [chat("A" + "CD" * 35 + "B", question) for question in ("GH", "GEFFH")]
    options = {"max_new_tokens": 4, "logits_processor": [seen], "eos_token_id": [], "seed": 0}
    results = generate(
        model, tokenizer, chats, heads=tmp_path / "heads", guidance=guidance, **options
    )
    assert op_calls[-1].shared_prefix == 80
    for messages, result, logits in zip(chats, results, seen.scores, strict=True):
        prompt = chat_ids(tokenizer, messages)
        a, b, g, h = (prompt.index(NAMES.index(letter)) for letter in "ABGH")
        spans = [(a, b + 1, rules.RULE, 1), (g, h + 1, rules.QUESTION, 1)]
        expected = rules.expected_log_p(model, prompt, result.token_ids, spans, weights, guidance)
        torch.testing.assert_close(logits.log_softmax(1), expected, atol=2e-4, rtol=0)


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.names.append(func.name())
        return result


@pytest.mark.parametrize("default", ["prefix", "system"])
def test_each_default_takes_one_launch_a_layer(default, monkeypatch, tmp_path):
    model, layers = tiny("llama", vocab_size=len(NAMES), num_hidden_layers=12), []
    attend = hf_attention.layer_attention

    def counted(*arguments):
        with Launches() as launches:
            result = attend(*arguments)
        layers.append(launches.names)
        return result

    rules.random_heads(model, tmp_path / "heads")
    monkeypatch.setattr(hf_attention, "layer_attention", counted)
    options = {default: "AB"} | ({"heads": tmp_path / "heads"} if default == "system" else {})
    generate(model, letter_tokenizer(), "CD", max_new_tokens=3, eos_token_id=[], **options)
    # The first layer, and the first with a floor, prepare what the others use.
    others = [names for layer, names in enumerate(layers[-12:]) if layer not in (0, 6)]
    assert others == [["lapa2_ext::biased_attention"]] * 10
