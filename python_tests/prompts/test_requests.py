import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lapa2_ext.attention.layers import Layers
from lapa2_ext.control.steering import Steering
from lapa2_ext.engine.sequence import left_padded
from lapa2_ext.hf.tables import span_table
from lapa2_ext.prompts.requests import RequestBuilder


def lay_out(tokenizer, prompt, prefix=None, system=None, anchor=True, virtual=0):
    steering = Steering(prefix=prefix, system=system, anchor_alpha=0.5 if anchor else None)
    return RequestBuilder(tokenizer, virtual).from_prompt(prompt, steering, "it")[0]


def described(tokenizer, prompt, prefix=None, system=None):
    row = lay_out(tokenizer, prompt, prefix, system, anchor=bool(prompt))
    spans = [tokenizer.decode([row.ids[i] for i in boost.positions]) for boost in row.spans]
    return tokenizer.decode(row.ids), *spans


@pytest.mark.parametrize(
    ("prefix", "prompt", "spans"),
    [
        ("Very positive:", "The movie", ("Very positive:", " The movie")),
        ("Very positive: ", "The movie", ("Very positive:", " The movie")),
        ("Very positive:", " The movie", ("Very positive:", " The movie")),
        ("Review:\n", "The movie", ("Review:\n", "The movie")),
        ("end", "end end", ("end", " end end")),
        ("happ", "happ", ("happ", " happ")),
        ("Joy 😀", "漢字", ("Joy 😀", " 漢字")),
        ("Very positive:", "", ("Very positive:",)),
        (None, "The movie", ("The movie",)),
    ],
)
def test_start_token_prefix_one_space_prompt(gpt2, prefix, prompt, spans):
    assert described(gpt2[1], prompt, prefix) == ("<|endoftext|>" + "".join(spans), *spans)


@pytest.mark.parametrize(("system", "prompt"), [("Be sad.", "Be sad."), ("system", "user")])
def test_a_chat_boosts_the_messages_and_not_the_markers(smollm, system, prompt):
    tokenizer = smollm[1]
    text, *spans = described(tokenizer, prompt, system=system)
    assert text == (
        f"<|im_start|>system\n{system}<|im_end|>\n"
        f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    )
    assert spans == [system, prompt]
    first, second = lay_out(tokenizer, prompt, system=system).spans
    assert (first.positions.start, second.positions.start) == (3, first.positions.stop + 5)


def test_an_adapters_tokens_come_first(gpt2):
    plain, prefixed = (
        lay_out(gpt2[1], "The movie", prefix, anchor=False, virtual=5)
        for prefix in (None, "Very positive:")
    )
    assert [row.spans[0].positions for row in (plain, prefixed)] == [range(5), range(6, 9)]


WORDS = st.sampled_from(["end", "End", "end.", "é", "😀", "漢字", "007", ":", "a\nb", "'s"])
PHRASES = st.lists(WORDS, min_size=1, max_size=5).map(" ".join)


@settings(derandomize=True, deadline=None)
@given(
    pairs=st.lists(st.tuples(PHRASES, PHRASES), min_size=1, max_size=4), virtual=st.integers(0, 3)
)
def test_in_any_padded_batch_the_spans_hold_the_prefix_and_the_prompt(gpt2, pairs, virtual):
    tokenizer = gpt2[1]
    rows = [lay_out(tokenizer, prompt, prefix, virtual=virtual) for prefix, prompt in pairs]
    padded, mask = left_padded([row.ids for row in rows], torch.device("cpu"))
    mask = torch.nn.functional.pad(mask, (virtual, 0), value=True)
    table = span_table(gpt2[0], rows, mask, Layers(1))
    for ids, spans, (prefix, prompt) in zip(padded, table.slots, pairs, strict=True):
        texts = [tokenizer.decode(ids[start:stop]) for start, stop in spans - virtual]
        assert texts == [prefix, f" {prompt}"]
    assert table.lengths[:, -1].tolist() == [virtual + len(row.ids) for row in rows]
