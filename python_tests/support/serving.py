"""Requests for vLLM, each with the oracle for its log-probabilities."""

import itertools
from typing import NamedTuple

import torch

from lapa2_ext import Constant, HeadFloor, LengthAware, Span
from support import rules
from support.chats import NAMES, chat, chat_ids, letter_tokenizer
from support.models import tiny
from support.spans import expected_logits

TOKENIZER = letter_tokenizer()
SYSTEM = "A" + "cd" * 16 + "B"
CHAT = chat(SYSTEM, "Cabab", "abF", "G" + "ab" * 5 + "H")
PROMPT = chat_ids(TOKENIZER, CHAT)


def place(first, last, prompt=PROMPT):
    return prompt.index(NAMES.index(first)), prompt.index(NAMES.index(last)) + 1


class Served(NamedTuple):
    """A tiny model, saved with its tokenizer and with calibrated heads."""

    model: torch.nn.Module
    weights: torch.Tensor
    folder: str
    heads: str

    @classmethod
    def of(cls, family, folder, **changes):
        model = tiny(family, vocab_size=len(NAMES), max_position_embeddings=256, **changes)
        model.save_pretrained(folder)
        TOKENIZER.save_pretrained(folder)
        weights = rules.random_heads(model, folder / "heads")
        return cls(model, weights, str(folder), str(folder / "heads"))

    def under_spans(self, new, spans, prompt=PROMPT):
        return expected_logits(self.model, prompt, new, spans).log_softmax(1)

    def under_rules(self, new, spans, prompt=PROMPT):
        return rules.expected_log_p(self.model, prompt, new, spans, self.weights)


class Case(NamedTuple):
    settings: dict | None
    spans: (
        list | float
    )  # for the oracle: `Span`s, the rows that heads stand for, or the boost of `RuleGain`

    def check(self, served, new, log_p, prompt=PROMPT):
        if isinstance(self.spans, float):
            layout = rules.layout_of(prompt, self.spans)
            expected = rules.default_log_p(served.model, prompt, new, layout)
        elif self.spans and not isinstance(self.spans[0], Span):
            expected = served.under_rules(new, self.spans, prompt)
        else:
            expected = served.under_spans(new, self.spans, prompt)
        actual = torch.tensor(log_p)
        torch.testing.assert_close(actual, expected[range(len(new)), new], atol=1e-4, rtol=0)


def default(boost, settings):
    parts = [("AB", rules.RULE), ("GH", rules.QUESTION), ("CF", rules.HISTORY)]
    return Case(settings, [(*place(*letters), role, boost) for letters, role in parts])


PLAIN = Case(None, [])
CASES = [
    PLAIN,
    default(1, {}),
    default(2.5, {"boost": 2.5}),
    Case({"boost": 0}, []),
    Case({"alpha": 1.5}, [Span(positions=place("A", "B"), schedule=LengthAware(1.5))]),
    Case(
        {"schedule": {"name": "Constant", "value": 2}, "prefill": True, "boost": -1},
        [Span(positions=place("A", "B"), schedule=Constant(2, prefill=True), boost=-1)],
    ),
    Case(
        {
            "spans": [
                {"text": "Gab", "schedule": {"name": "LengthAware", "alpha": 1}, "boost": 2},
                {"message": 1},
                "Acd",
            ],
            "schedule": {"name": "HeadFloor", "floor": 0.6, "prefill": True},
        },
        [
            Span(positions=(g := place("G", "H")[0], g + 3), schedule=LengthAware(1), boost=2),
            Span(positions=(c := place("C", "F")[0], c + 5), schedule=HeadFloor(0.6, prefill=True)),
            Span(positions=(a := place("A", "B")[0], a + 3), schedule=HeadFloor(0.6, prefill=True)),
        ],
    ),
    Case({"schedule": "RuleGain"}, 1.0),
    Case({"schedule": "RuleGain", "boost": 0.6}, 0.6),
]


def many_settings(count):
    kinds = (
        lambda x: {"boost": x},
        lambda x: {"boost": x, "schedule": "RuleGain"},
        lambda x: {"alpha": x, "prefill": True},
        lambda x: {"spans": ["Cab", {"text": "Gab", "boost": -x}]},
        lambda x: {"schedule": {"name": "HeadFloor", "floor": x / 4}},
    )
    pairs = zip(itertools.cycle(kinds), range(count))
    return [kind(0.5 + 3 * i / count) for kind, i in pairs]
