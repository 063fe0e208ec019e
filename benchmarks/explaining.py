"""Times `explain` on a system message of 24 lines and 360 tokens, which is about 300 words, and a
reply of 100 tokens."""

import functools

import harness
from models import random_model

import lapa2_ext

# The model's shape, the lines, the tokens of each, and those of the reply.
SETTINGS, QUICK = ("granite-4.0-350m", 24, 15, 100), ("tiny", 2, 3, 4)


def main() -> None:
    options, table = harness.arguments(__doc__), harness.Table()
    shape, lines, each, new = QUICK if options.quick else SETTINGS
    model, tokenizer = random_model(shape, options.device)
    tokenizer.add_tokens(["\n"])
    system = "\n".join([" ".join("2" * (each - 1))] * lines)
    chat = [{"role": "system", "content": system}, {"role": "user", "content": " ".join("3" * 10)}]
    explain = functools.partial(lapa2_ext.explain, model, tokenizer, chat, progress=False)
    for name, own in (("given", {"reply": " ".join("4" * new)}), ("new", {"max_new_tokens": new})):
        seconds = harness.seconds(functools.partial(explain, **own), options.device)
        table.add({"model": shape, "reply": name, "seconds": seconds})


if __name__ == "__main__":
    main()
