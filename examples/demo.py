"""One long generation without and with LaPA², side by side, from the same seed."""

from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import AutoModelForCausalLM, AutoTokenizer

import lapa2_ext

MODEL, PREFIX, PROMPT, TOKENS = "openai-community/gpt2", "Very positive:", "The movie", 320

model = AutoModelForCausalLM.from_pretrained(MODEL)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
console = Console()

texts = []
with console.status(f"Generating {TOKENS} tokens, twice"):
    for alpha in (0, None):  # off, and the default schedule
        (result,) = lapa2_ext.generate(
            model,
            tokenizer,
            PROMPT,
            prefix=PREFIX,
            alpha=alpha,
            seed=0,
            min_new_tokens=TOKENS,
            max_new_tokens=TOKENS,
        )
        texts.append(Text.assemble((f"{PREFIX} {PROMPT}", "bold"), result.text))

table = Table(title=f"{MODEL}, {TOKENS} new tokens", expand=True)
table.add_column("Without LaPA²", ratio=1)
table.add_column("With LaPA²", ratio=1)
table.add_row(*texts)
console.print(table)
