"""The batches that `generate` forms do not show in its results."""

import string

import pytest
import torch
import transformers
from support.chats import NAMES, chat, chat_model, letter_tokenizer
from support.models import tiny

from lapa2_ext import PreAdd, generate

MODEL, TOKENIZER = chat_model(), letter_tokenizer()
SIZES = {"vocab_size": len(NAMES), "max_position_embeddings": 1024}
ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64}
BY_WIDTH = {
    "phi3": {
        "original_max_position_embeddings": 64,
        "rope_parameters": ROPE | {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
    },
    "llama4_text": {"head_dim": 8, "num_key_value_heads": 2, "num_local_experts": 2}
    | {"intermediate_size": 48, "intermediate_size_mlp": 48, "no_rope_layers": [1, 0]}
    | {"floor_scale": 64, "attn_scale": 0.5},
}


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize(
    "options", [{}, {"num_return_sequences": 2, "do_sample": True}, {"num_beams": 2}]
)
def test_a_constraint_gets_the_number_of_its_own_prompt(options, batch_size):
    def allowed(number, _):
        return TOKENIZER.encode(string.ascii_letters[number])

    options = options | {"prefix_allowed_tokens_fn": allowed, "max_new_tokens": 1}
    ours = generate(MODEL, TOKENIZER, ["Hi"] * 18, system="A", batch_size=batch_size, **options)
    samples = options.get("num_return_sequences", 1)
    assert [x.text for x in ours] == [x for x in string.ascii_letters[:18] for _ in range(samples)]


class Spelling:
    """It counts its calls, as a grammar does."""

    def __init__(self):
        self.left = TOKENIZER.encode("yes")

    def __call__(self, ids, scores):
        return torch.full_like(scores, -1e4).index_fill(1, torch.tensor(self.left.pop(0)), 0)


@pytest.mark.parametrize(("prompts", "samples"), [(17, 1), (1, 17)])
def test_a_call_is_one_run_of_a_logits_processor(prompts, samples):
    options = {"logits_processor": [Spelling()], "num_return_sequences": samples}
    results = generate(MODEL, TOKENIZER, ["Hi"] * prompts, system="A", max_new_tokens=3, **options)
    assert [x.text for x in results] == ["yes"] * 17


@pytest.mark.parametrize("family", BY_WIDTH)
@pytest.mark.parametrize("length", [12, 80], ids=["crosses the limit", "begins past it"])
def test_a_long_chat_does_not_change_a_short_one(family, length):
    if (family, length) == ("phi3", 12) and transformers.__version__.startswith("5.17."):
        pytest.skip("there, Phi-3 loses its cache at the limit, and steering stops with that cause")
    model, chats = (
        tiny(family, **SIZES, **BY_WIDTH[family]),
        [chat("A", "B"), chat("A", "q" * length)],
    )
    options = {"do_sample": False, "max_new_tokens": 30}
    together, alone = (
        generate(model, TOKENIZER, chats, batch_size=x, **options) for x in (None, 1)
    )
    assert together == alone
    if family == "llama4_text":  # the engine gives each length a pass of its own
        return
    with pytest.raises(ValueError, match=r"logits_processor needs all prompts .* batch_size"):
        generate(model, TOKENIZER, chats, logits_processor=[Spelling()], **options)
    with pytest.raises(ValueError, match="PreAdd cannot run"):
        generate(model, TOKENIZER, "q" * 80, method=PreAdd("Sad:"), **options)


@pytest.mark.parametrize("options", [{"max_length": 12}, {"min_length": 12, "max_new_tokens": 9}])
def test_a_length_does_not_count_padding(options):
    def ending(ids, scores):
        return scores.index_fill(1, torch.tensor(2), 99).where(scores.isfinite(), scores)

    options = options | {"do_sample": False, "eos_token_id": 2, "batch_size": 2}
    options |= {"logits_processor": [ending]} if "min_length" in options else {}
    results = generate(MODEL, TOKENIZER, ["abc", "abcdefgh"], **options)
    assert [len(x.token_ids) for x in results] == [8, 3]


@pytest.mark.parametrize("name", ["output_attentions", "output_scores"])
def test_what_a_result_cannot_hold_is_refused(name):
    with pytest.raises(ValueError, match=f"{name} cannot be returned.*steer"):
        generate(MODEL, TOKENIZER, "Hi", return_dict_in_generate=True, **{name: True})
