"""A tokenizer with a token for each character, and chat templates of each public kind."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from lapa2_ext import generate
from support.models import tiny

SPECIAL = ["<pad>", "<s>", "</s>", "<|open|>", "<|close|>", "<|user|>", "<|reply|>"]
NAMES = [*SPECIAL, *string.ascii_letters, *string.digits, *string.punctuation, " ", "\n"]

_SYSTEM = "{% set system = messages[0].content if messages[0].role == 'system' else DEFAULT %}"
_TURNS = (
    "{% for m in messages if m.role != 'system' %}<|open|>"
    "{% if m.role == 'tool' %}user{{ '\n' }}<result>{{ m.content }}</result>"
    "{% else %}{{ m.role + '\n' }}{{ WORDS }}{% endif %}<|close|>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|open|>assistant{{ '\n' }}{% endif %}"
)


def turns(block="{{ system }}", default="'Be helpful.'", words="m.content"):
    """Each message between two special tokens, with this as the system's block."""
    opening = _SYSTEM.replace("DEFAULT", default) + "<|open|>system{{ '\n' }}"
    return opening + block + "<|close|>{{ '\n' }}" + _TURNS.replace("WORDS", words)


def every_role(words="{{ m.content }}", loop="messages"):
    """With no special place for a system message."""
    turn = "<|open|>{{ m.role + '\n' }}" + words + "<|close|>{{ '\n' }}"
    reply = "{% if add_generation_prompt %}<|open|>assistant{{ '\n' }}{% endif %}"
    return "{% for m in " + loop + " %}" + turn + "{% endfor %}" + reply


def _if_tools(text):
    return "{% if tools %}" + text + "{% endif %}"


_EACH_TOOL = "{% for t in tools %}{{ t | tojson(indent=2) }}{{ '\n\n' }}{% endfor %}"
TEMPLATES = {
    "plain": turns(),
    "tools after": turns("{{ system }}" + _if_tools("{{ '\n\nTools: ' }}{{ tools | tojson }}")),
    "tools before": turns(_if_tools("Tools: " + _EACH_TOOL) + "{{ system }}"),
    "tools by name": turns(
        "{{ system }}"
        + _if_tools("{{ '\n' }}Call:{% for t in tools %} {{ t.function.name }};{% endfor %} Go.")
    ),
    "a header of options": turns(
        _if_tools("Mode: tools{{ '\n' }}")
        + "Date: {{ day | default(strftime_now('%d %B')) }}{{ '\n' }}"
        + "{% if think %}Think first.{{ '\n' }}{% endif %}"
        + "{% if effort == 'high' %}Try hard.{{ '\n' }}{% endif %}{{ system }}"
    ),
    "a trailer of options": turns("{{ system }}{% if think %}{{ '\n' }}Think first.{% endif %}"),
    "a flag": turns(
        "Quick: {{ '/quick' in system }}{{ '\n' }}{{ system.replace('/quick', '').strip() }}"
    ),
    "trimmed reasoning": turns(words="m.content.split('</think>')[-1] | trim"),
    "no opening": (
        "<s>{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}<|reply|>"
        "{% else %}{{ m.content }}{{ '</s>' if m.role != 'system' }}{% endif %}{% endfor %}"
    ),
    "system inside the first turn": (
        "<s>[Q] {% for m in messages %}{% if m.role == 'system' %}[R]{{ m.content }}[/R] "
        "{% elif m.role == 'user' %}{{ m.content }} [/Q] "
        "{% else %}{{ m.content }}</s><s>[Q] {% endif %}{% endfor %}"
    ),
}
MERGING = (
    "{% for m in messages %}{% if m.role != 'user' or loop.index0 != 1 %}"
    "{{ '<|reply|>' if m.role == 'assistant' else '<|user|>' }}{% endif %}"
    "{{ m.content }}{{ '\n\n' if m.role == 'system' else '</s>' }}{% endfor %}<|reply|>"
)


def letter_tokenizer(template=TEMPLATES["plain"]):
    core = Tokenizer(models.BPE({name: token for token, name in enumerate(NAMES)}, []))
    core.decoder = decoders.Fuse()
    return _wrapped(core, template)


def _wrapped(core, template):
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=SPECIAL[3:],
        chat_template=template,
        padding_side="left",
    )


def chat(*texts):
    """A system message, unless it is None, and then turns of the user and the assistant."""
    roles = ["system", *["user", "assistant"] * len(texts)]
    return [{"role": x, "content": y} for x, y in zip(roles, texts, strict=False) if y is not None]


def chat_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options).input_ids


def chat_model():
    return tiny("llama", vocab_size=len(NAMES), max_position_embeddings=1024)


def byte_tokenizer(template=TEMPLATES["plain"], leading_space=False):
    """As Llama 2's: a rare character becomes its bytes, and decoding drops a first space."""
    names = [*NAMES, "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({x: i for i, x in enumerate(names)}, [], byte_fallback=True))
    steps = [normalizers.Prepend("▁")] * leading_space + [normalizers.Replace(" ", "▁")]
    core.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return _wrapped(core, template)


def dictated(model, tokenizer, ids, prompt, **options):
    """The result of `generate` when the model writes these tokens."""
    upcoming = iter(ids)

    def dictate(_, scores):
        return torch.full_like(scores, -1e4).index_fill(1, torch.tensor(next(upcoming)), 0)

    options |= {"max_new_tokens": len(ids), "do_sample": False, "logits_processor": [dictate]}
    return generate(model, tokenizer, [prompt], **options)[0]
