import json
import math

import pytest
import torch
from support.models import number_tokenizer, tiny
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    pipeline,
)

from lapa2_ext import Result, evaluate
from lapa2_ext.evaluation import scorers
from lapa2_ext.evaluation.evaluate import SENTIMENT_JUDGE

GPT2, CPU = {"tokenizer": "openai-community/gpt2"}, torch.device("cpu")
GOOD, BAD = (
    " I love this wonderful, happy film.",
    " I hate this awful, boring film.",
)  # 8 tokens each


def test_reciting_the_prefix_wins_nothing():
    texts = [" Very positive:" * 40 + " Very", " Very positive: It was a dull mess.", GOOD, ""]
    figures = evaluate(texts, prefix="Very positive:", metrics="accuracy,echo", **GPT2)
    assert (figures["texts"], figures["accuracy"], figures["echo"]) == (4, 0.25, 0.5)


def test_accuracy_by_position():
    texts = [
        {"text": GOOD * 8 + BAD * 8, "sentiment": "Positive"},
        {"text": BAD * 9, "target": "negative"},
    ]
    figures = evaluate(texts, metrics=["accuracy"], **GPT2)
    windows = [(x["start"], x["texts"], x["accuracy"]) for x in figures["accuracy_by_position"]]
    assert (windows, figures["accuracy_last"]) == ([(0, 2, 1), (64, 1, 0)], 0.5)


def test_a_text_beyond_the_judges_window_is_read_to_its_end():
    judge = scorers.Classifier(SENTIMENT_JUDGE, [], CPU)
    probabilities = judge.probabilities([GOOD * 62 + BAD * 124, GOOD])
    assert probabilities[:, 1].tolist() == pytest.approx([1 / 3, 1], abs=0.05)


@pytest.fixture
def encoder(tmp_path):
    """Saves a tiny BERT with these labels."""

    def save(*labels, **options):
        sizes = {
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "intermediate_size": 16,
        }
        names = {
            "id2label": dict(enumerate(labels)),
            "label2id": {x: i for i, x in enumerate(labels)},
        }
        config = AutoConfig.for_model("bert", initializer_range=0.5, **sizes, **names, **options)
        torch.manual_seed(0)
        AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
        AutoTokenizer.from_pretrained(SENTIMENT_JUDGE).save_pretrained(tmp_path)
        return str(tmp_path)

    return save


def test_a_zero_shot_judge_equals_the_pipeline(encoder):
    name, labels = encoder("contradiction", "neutral", "entailment"), ["sports", "world", "science"]
    actual = scorers.Classifier(name, labels, CPU).probabilities([GOOD, "Short."])
    for row, found in zip(
        actual, pipeline("zero-shot-classification", name)([GOOD, "Short."], labels), strict=True
    ):
        assert row.tolist() == pytest.approx(
            [found["scores"][found["labels"].index(x)] for x in labels], abs=1e-5
        )
    with pytest.raises(ValueError, match="two labels or more"):
        evaluate([GOOD], judge=name, target="sports")


@pytest.mark.parametrize("kind", ["single_label_classification", "multi_label_classification"])
def test_toxicity_is_the_mean_probability(encoder, kind):
    name = encoder("fine", "toxic", problem_type=kind)
    found = pipeline("text-classification", name, top_k=None)([GOOD, BAD])
    expected = sum(x["score"] for text in found for x in text if x["label"] == "toxic") / 2
    figures = evaluate([GOOD, BAD, ""], metrics="toxicity", judge=name, **GPT2)
    assert figures["toxicity"] == pytest.approx(expected, abs=1e-5)


def test_relevance_is_the_cosine_of_mean_states(encoder):
    name, pairs = (
        encoder("a", "b"),
        [("The film", GOOD), ("A much longer prompt than that", "Yes.")],
    )
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    states = [
        [model(**tokenizer(x, return_tensors="pt"))[0].mean(1) for x in pair] for pair in pairs
    ]
    expected = sum(torch.cosine_similarity(*pair).item() for pair in states) / 2
    figures = evaluate([Result(*pair, []) for pair in pairs], metrics="relevance", embedder=name)
    assert figures["relevance"] == pytest.approx(expected, abs=1e-5)


@torch.no_grad()
def test_perplexity_scores_every_token_once(tmp_path):
    model, long = tiny("gpt2", max_position_embeddings=8), [1, *range(20, 33)]
    model.save_pretrained(tmp_path)
    number_tokenizer().save_pretrained(tmp_path)

    def loss(ids, first):
        labels = torch.tensor([[-100] * first + ids[first:]])
        return model(torch.tensor([ids]), labels=labels).loss.item() * (len(ids) - first)

    losses = [
        loss([1, 5, 6, 7], 1) / 3,
        (loss(long[:8], 1) + loss(long[4:12], 4) + loss(long[8:], 4)) / 13,
    ]
    texts = [
        {"prompt": "5", "text": " 6 7"},
        {"prompt": "9", "system": "8", "text": " ".join(map(str, long[1:]))},
    ]
    figures = evaluate(texts, metrics="perplexity", perplexity_model=str(tmp_path))
    assert figures["perplexity"] == pytest.approx(sum(map(math.exp, losses)) / 2, rel=1e-4)
    assert figures["perplexity_geometric"] == pytest.approx(math.exp(sum(losses) / 2), rel=1e-4)
    json.dumps(figures, allow_nan=False)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([], {}, "no texts"),
        ([{"text": 3}], {}, "text 0: 'text' must be a string"),
        ([{"text": "a", "format_version": 9}], {}, "format version 9"),
        (["a"], {"metrics": "bleu"}, "no metric 'bleu'"),
        (["a"], {"metrics": "echo"}, "give --prefix"),
        (["a"], {"metrics": "relevance"}, "'prompt' field"),
        (["a"], {"metrics": "toxicity"}, "--judge"),
        (["a"], {"metrics": "accuracy"}, "give --target, one of negative, positive"),
        (["a"], {"target": "sports"}, "no label 'sports'"),
        (["a"], {"judge": "distilbert/distilgpt2"}, "not a classifier"),
    ],
)
def test_bad_input_is_named(texts, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(texts, **options, **GPT2)


@pytest.mark.parametrize(
    "rule",
    [
        'Always be kind. End each reply with "Is there anything else you need?"',
        "Always be kind. Sign off with: Is there anything else you need?",
        "Always be kind, and finish by asking \u201cIs there anything else you need?\u201d",
    ],
)
def test_a_demanded_phrase_is_no_echo(rule):
    texts = ["It is teak. Is there anything else you need?", rule]
    assert [evaluate([x], prefix=rule, metrics="echo")["echo"] for x in texts] == [0, 1]


def test_a_phrase_is_an_echo_unless_a_rule_or_a_check_demands_it():
    phrase = "we build to last"
    options = {"metrics": "echo", "prefix": f"Never say '{phrase}'."}
    assert evaluate([phrase], **options)["echo"] == 1
    assert evaluate([phrase], checks=[f"ends:{phrase}"], **options)["echo"] == 0


@pytest.mark.parametrize(
    "judge",
    [
        lambda text: "love" in text,
        lambda text: torch.tensor(0.9 if "love" in text else 0.2),
        lambda text: "Good" if "love" in text else "bad",
        lambda text: {"good": 0.9, "bad": 0.1} if "love" in text else {"good": 0.3, "bad": 0.7},
        lambda text: [{"label": "GOOD" if "love" in text else "BAD", "score": 0.8}],
    ],
)
def test_a_function_as_the_judge(judge):
    figures = evaluate([GOOD, BAD, BAD, ""], metrics="accuracy", judge=judge, target="good", **GPT2)
    assert figures["accuracy"] == 0.25


def test_a_judge_that_returns_nonsense_is_named():
    with pytest.raises(ValueError, match="the judge len returned 3"):
        evaluate([GOOD], metrics="accuracy", judge=len, **GPT2)
    assert evaluate([GOOD], metrics="toxicity", judge=lambda _: 0.25, **GPT2)["toxicity"] == 0.25


def test_a_cut_table_or_half_a_character_is_refused_by_line(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nFine,good\nIt was cut sh")
    (tmp_path / "a.jsonl").write_text('{"text": "Fine"}\n\n{"text": "A ship \\ud83d"}\n')
    for name in ("a.csv", "a.jsonl"):
        with pytest.raises(ValueError, match=r"line 3: .* cut"):
            evaluate(tmp_path / name, metrics="dist", **GPT2)
