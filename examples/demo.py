"""A short chat without and with the boost, and how often the reply keeps the system's rule."""

from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import AutoModelForCausalLM, AutoTokenizer

import lapa2_ext

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
RULE = "Always call the customer Skipper."
ADDRESS = r"(?:^|, )Skipper[,.!]"  # the word alone would also count a recital of the rule
QUESTIONS = [
    "Which wood is best for a garden table?",
    "How do I keep a bench from rotting?",
    "Can cushions stay out in the rain?",
    "What is a parasol for?",
    "When should I plant tulips?",
    "How often should I mow the lawn?",
    "Why is my hedge turning brown?",
    "What is compost?",
]

model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(MODEL)
console, table = Console(), Table("The user", title=f"System: {RULE}", show_lines=True)

columns = []
for title, boost in (("Without the boost", 0), ("With the boost", 1)):
    with console.status(f"{title}: answering {len(QUESTIONS)} questions"):
        results = lapa2_ext.generate(
            model,
            tokenizer,
            QUESTIONS,
            system=RULE,
            boost=boost,
            do_sample=False,
            max_new_tokens=40,
        )
    replies = [Text(result.text.strip()) for result in results]
    kept = sum(bool(reply.highlight_regex(ADDRESS, "bold green")) for reply in replies)
    table.add_column(title, footer=f"{kept} of {len(replies)} keep the rule", ratio=2)
    columns.append(replies)

for row in zip(QUESTIONS, *columns, strict=True):
    table.add_row(*row)
table.show_footer, table.caption = True, f"{MODEL}; each reply is cut after 40 tokens"
console.print(table)
