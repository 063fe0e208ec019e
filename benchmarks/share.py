"""Measures the share of attention on a prefix or system message, without and with LaPA².

The share is read from the weights that `generate(output_attentions=True)` returns for the pass
that chooses a given new token, and averaged over layers, heads and texts.
"""

import harness
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lapa2_ext
from lapa2_ext.control.steering import Steering
from lapa2_ext.prompts.requests import RequestBuilder

TOKENS = (2, 64, 256)
SAMPLES = 8
CASES = (
    ("openai-community/gpt2", "The movie", "Very positive:", None),
    (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Tell me about your visit to the museum.",
        None,
        "You always answer in a very negative tone.",
    ),
)


def main() -> None:
    tokens = TOKENS[:1] if harness.arguments(__doc__).quick else TOKENS
    print("model", "span", "alpha", *(f"token {token}" for token in tokens), sep=" | ")
    for name, prompt, prefix, system in CASES:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
        steering = Steering(prefix=prefix, system=system)
        (request,) = RequestBuilder(tokenizer).from_prompt(prompt, steering, "the prompt")
        span, ids = request.spans[0].positions, torch.tensor([request.ids])
        for alpha in (0, 0.5):
            torch.manual_seed(0)
            with lapa2_ext.steer(model, tokenizer, prefix=prefix, alpha=alpha):
                out = model.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    do_sample=True,
                    top_k=200,
                    num_return_sequences=SAMPLES,
                    min_new_tokens=tokens[-1],
                    max_new_tokens=tokens[-1],
                    output_attentions=True,
                    return_dict_in_generate=True,
                )
            shares = (torch.stack(out.attentions[n - 1])[..., span].sum(-1).mean() for n in tokens)
            print(name, f"{len(span)} tokens", alpha, *(f"{s:.2%}" for s in shares), sep=" | ")


if __name__ == "__main__":
    main()
