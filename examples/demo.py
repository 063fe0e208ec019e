"""A chat that has drifted from its rule, continued without and with the boost."""

import re

from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import AutoModelForCausalLM, AutoTokenizer

import lapa2_ext

MODEL = "ibm-granite/granite-4.0-350m"
RULE = "Always answer in French."
FRENCH = re.compile(r"(?is)(\b(le|la|les|des|est|et|une?|vous|pour|du|de|il|en)\b.*){2}")
SO_FAR = [
    ("system", RULE),
    ("user", "Which wood is best for a garden table?"),
    ("assistant", "Teak is a good choice, because it stands up to the rain."),
    ("user", "Does it need oil?"),
    ("assistant", "No, but it turns grey if you leave it untreated."),
]
QUESTIONS = [
    "What is a parasol for?",
    "When should I plant tulips?",
    "How often should I mow the lawn?",
    "Why is my hedge turning brown?",
    "What is compost?",
    "How do I keep slugs away?",
    "Why do bees visit flowers?",
    "What grows well in the shade?",
]

model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(MODEL)
earlier = [{"role": role, "content": words} for role, words in SO_FAR]
chats = [[*earlier, {"role": "user", "content": question}] for question in QUESTIONS]

console, table = Console(), Table("The next question", show_lines=True, show_footer=True)
for role, words in SO_FAR:
    console.print(Text.assemble((f"{role:>9}: ", "bold"), words))

columns = []
for title, boost in (("Without the boost", 0), ("With the boost", 1)):
    with console.status(f"{title}: answering {len(QUESTIONS)} questions"):
        results = lapa2_ext.generate(
            model, tokenizer, chats, boost=boost, do_sample=False, max_new_tokens=32
        )
    replies = [Text(x.text.strip(), "green" if FRENCH.search(x.text) else "") for x in results]
    kept = sum(bool(reply.style) for reply in replies)
    table.add_column(title, footer=f"{kept} of {len(replies)} keep the rule", ratio=2)
    columns.append(replies)

for row in zip(QUESTIONS, *columns, strict=True):
    table.add_row(*row)
table.caption = f"{MODEL}; each reply is cut after 32 tokens"
console.print(table)
