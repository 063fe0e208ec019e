import functools
import json
from pathlib import Path

import pytest
import torch
from support.chats import chat
from support.spans import at
from transformers import AutoModelForCausalLM, AutoTokenizer

from lapa2_ext import generate, steer

# Greedy continuations by the LaPA² authors' released code.
REFERENCE = Path(__file__).parents[1] / "data" / "reference_greedy.jsonl"
ROWS = [json.loads(line) for line in REFERENCE.read_text().splitlines()]
ROWS = [row for row in ROWS if row["method"] == "prompt"]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['target']}-{row['alpha']}")
def test_reproduces_the_authors_code(gpt2, row):
    model, tokenizer = gpt2
    prefix = f"Very {row['target']}:"
    inputs = tokenizer(tokenizer.bos_token + prefix + row["prompt"], return_tensors="pt")
    with steer(model, spans=at((0, len(tokenizer.encode(prefix)))), alpha=row["alpha"]):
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


def test_the_default_makes_a_rule_hold_after_drift():
    name = "ibm-granite/granite-4.0-350m"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    earlier = ["Always answer in German.", "What is tin?", "It is a soft metal."]
    earlier += ["Is it rare?", "It is fairly rare, and mostly mined in Asia."]
    chats = [chat(*earlier, x) for x in ("What is compost?", "Why do owls hoot?", "Is ice wet?")]
    write = functools.partial(generate, model, AutoTokenizer.from_pretrained(name), chats)
    plain, boosted = (write(boost=x, do_sample=False, max_new_tokens=8) for x in (0, 1))
    in_german = [sum(" ist " in x.text for x in replies) for replies in (plain, boosted)]
    assert in_german[0] == 0 and in_german[1] >= 2
