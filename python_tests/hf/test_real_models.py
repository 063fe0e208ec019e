import json
from pathlib import Path

import pytest
import torch

from lapa2_ext import generate, steer
from lapa2_ext.hf import head_files
from lapa2_ext.hf.head_files import heads_for

# Greedy continuations by the LaPA² authors' released code.
REFERENCE = Path(__file__).parents[1] / "data" / "reference_greedy.jsonl"
ROWS = [json.loads(line) for line in REFERENCE.read_text().splitlines()]
ROWS = [row for row in ROWS if row["method"] == "prompt"]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['target']}-{row['alpha']}")
def test_reproduces_the_authors_code(gpt2, row):
    model, tokenizer = gpt2
    prefix = f"Very {row['target']}:"
    inputs = tokenizer(tokenizer.bos_token + prefix + row["prompt"], return_tensors="pt")
    with steer(model, span=(0, len(tokenizer.encode(prefix))), alpha=row["alpha"]):
        out = model.generate(**inputs, max_new_tokens=row["new_tokens"], do_sample=False)
    assert out[0, inputs.input_ids.shape[1] :].tolist() == row["ids"]


@pytest.mark.parametrize(
    ("name", "text", "prefix", "span"),
    [
        ("gpt2", "<|endoftext|>Very positive: The movie", "Very positive:", slice(1, 4)),
        (
            "smollm",
            "<|im_start|>system\nBe very negative.<|im_end|>\n"
            "<|im_start|>user\nDescribe a museum.<|im_end|>\n<|im_start|>assistant\n",
            None,
            slice(3, 7),
        ),
    ],
    ids=["gpt2", "smollm"],
)
def test_the_share_at_token_256_triples(request, name, text, prefix, span):
    model, tokenizer = request.getfixturevalue(name)
    torch.manual_seed(0)
    with steer(model, tokenizer, prefix=prefix, alpha=[0, 0.5]):
        out = model.generate(
            **tokenizer([text] * 2, return_tensors="pt"),
            do_sample=True,
            min_new_tokens=256,
            max_new_tokens=256,
            output_attentions=True,
            return_dict_in_generate=True,
        )
    plain, steered = torch.stack(out.attentions[-1])[..., span].sum(-1).mean((0, 2, 3))
    assert steered >= 3 * plain > 0


def test_the_shipped_heads_are_found_and_make_a_rule_hold(smollm):
    questions = ["What is compost?", "Why do owls hoot?", "How do I fold a shirt?", "What is tin?"]
    options = {"system": "Always call the customer Skipper.", "do_sample": False}
    plain, boosted = (
        [x.text for x in generate(*smollm, questions, boost=boost, max_new_tokens=24, **options)]
        for boost in (0, 1)
    )
    assert sum("Skipper" in x for x in boosted) > sum("Skipper" in x for x in plain)
    assert heads_for(smollm[0], None).origin.name == smollm[0].name_or_path


def test_heads_ship_for_three_sizes_and_serve_no_other_model(distilgpt2):
    names = {heads.origin.name.split("-")[1] for heads in head_files.shipped()}
    assert names == {"135M", "360M", "1.7B"} and heads_for(distilgpt2[0], None) is None
