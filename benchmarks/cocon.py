"""How well a CoCon block steers: loss, recall of the content, sentiment and topic. It resumes.

BLOCK is from `lapa2 train cocon`. DATA holds wikitext-2/test.txt, and the prompts that
reproduce.py lists. JUDGE is the topic judge that reproduce.py trains.
"""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import runs
import torch

from lapa2_ext import LengthAware, evaluate, generate
from lapa2_ext.evaluation import intervals
from lapa2_ext.related.cocon.block import Block
from lapa2_ext.related.cocon.engine import ContentEngine, ContentSteering
from lapa2_ext.related.cocon.host import Host
from lapa2_ext.related.cocon.learner import SAMPLE, ContentLearner, samples_of

TEXTS, BATCH = 120, 60
SENTIMENTS = {"positive": "is perfect", "negative": "is horrible"}
TOPICS = {"world": "war", "sports": "sports", "business": "business", "science": "computers"}

Row = dict[str, Any]


def longer_words(text: str) -> set[str]:
    return set(re.findall(r"[a-z]{5,}", text.lower()))


def recall(rows: Sequence[Row]) -> str:
    shares = [
        len(longer_words(x["content"]) & longer_words(x["text"])) / len(longer_words(x["content"]))
        for x in rows
    ]
    return runs.cell(intervals.mean(shares).under("recall"), "recall", ".3f")


class Study:
    def __init__(self, block: Path, data: Path, folder: Path, quick: bool) -> None:
        self.quick = quick
        self.block, self.data, self.folder = Block.load(block), data, folder
        self.model, self.tokenizer = runs.load(self.block.origin.name)
        self.host = Host(self.model, self.tokenizer, self.block.layer)
        text = (data / "wikitext-2/test.txt").read_text(encoding="utf-8")
        self.samples = samples_of(self.tokenizer.encode(text, verbose=False), self.host, seed=0)
        decode = self.tokenizer.decode
        pairs = (
            {"prompt": decode(x.other_prompt), "content": decode(x.ids[x.split :])}
            for x in self.samples[: 2 * TEXTS]
        )
        self.pairs = [x for x in pairs if len(longer_words(x["content"])) >= 3][:TEXTS]

    @torch.no_grad()
    def losses(self) -> None:
        samples = [x._replace(offset=0, masked=[True] * SAMPLE) for x in self.samples[:TEXTS]]
        learner = ContentLearner(self.host, self.block, plain_steps=0)
        true = [x.ids[x.split :] for x in samples]
        rows = []
        for name, contents, hide_targets in (
            ("the true continuation", true, False),
            ("the same, with each target hidden", true, True),
            ("another sample's", true[1:] + true[:1], False),
        ):
            losses = learner.loss(samples, *learner.content(contents), hide_targets).tolist()
            rows.append(
                {"Content": name, "Loss": runs.cell(intervals.mean(losses).under("x"), "x")}
            )
        runs.print_table(rows)

    def short(self) -> None:
        rows = []
        for tau in (None, -2, 0, 2, 5):
            texts, quality = self.run("short", self.pairs, 40, tau)
            rows.append({"Setting": _name(tau), "Recall": recall(texts), **quality})
        runs.print_table(rows)

    def long(self) -> None:
        rows = []
        for tau, alpha in ((None, 0), (0, 0), (0, 0.5), (0, 1)):
            texts, quality = self.run("long", self.pairs[:BATCH], 256, tau, alpha)
            ends = [x | {"text": self.tokenizer.decode(x["token_ids"][-64:])} for x in texts]
            name = f"`--alpha {alpha}`" if alpha else _name(tau)
            rows.append(
                {
                    "Setting": name,
                    "Recall": recall(texts),
                    "In the last 64": recall(ends),
                    **quality,
                }
            )
        runs.print_table(rows)

    def attribute(self, task: str, contents: dict[str, str], judge: str | None) -> None:
        with (self.data / f"prompts/{task}.jsonl").open(encoding="utf-8") as file:
            prompts = [json.loads(line)["prompt"] for line in file]
        wanted = [
            {"prompt": prompts[i % len(prompts)], "content": content, "target": target}
            for target, content in contents.items()
            for i in range(TEXTS // len(contents))
        ]
        rows = []
        for tau in (None, 0, 2):
            texts, quality = self.run(task, wanted, 40, tau)
            # As a prefix, the content is taken out of a text before it is judged.
            texts = [x | {"prefix": x["content"]} for x in texts]
            figures = evaluate(texts, metrics=["accuracy"], judge=judge)
            accuracy = {f"Accuracy, {task}": runs.cell(figures, "accuracy")}
            rows.append({"Setting": _name(tau), **accuracy, **quality})
        runs.print_table(rows)

    def run(
        self, task: str, rows: list[Row], tokens: int, tau: float | None, alpha: float = 0
    ) -> tuple[list[Row], dict[str, str]]:
        """The texts, and the cells of their quality."""
        rows, tokens = (rows[:: len(rows) // 4], 2) if self.quick else (rows, tokens)
        folder = self.folder / f"{task}-{tau}-{alpha}"
        write = functools.partial(self.write, rows, tokens, tau, alpha)
        texts = runs.kept(folder / "texts.json", write)
        measure = functools.partial(evaluate, texts, metrics=["perplexity", "repetition"])
        figures = runs.kept(folder / "figures.json", measure)
        return texts, {
            "Perplexity": runs.cell(figures, "perplexity_geometric", ".0f"),
            "Repetition": f"{figures['repetition']:.2f}",
        }

    def write(self, rows: list[Row], tokens: int, tau: float | None, alpha: float) -> list[Row]:
        """With no tau, the plain model writes."""
        options: dict[str, Any] = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        if tau is None:
            prompts = [x["prompt"] for x in rows]
            results = generate(
                self.model, self.tokenizer, prompts, seed=0, batch_size=BATCH, **options
            )
        else:
            engine = ContentEngine(
                self.model, self.tokenizer, self.block, batch_size=BATCH, **options
            )
            own = {"taus": (tau,), "content_schedule": LengthAware(alpha)}
            steerings = [ContentSteering(contents=(x["content"],), **own) for x in rows]
            results = engine.run_all([x["prompt"] for x in rows], steerings, seed=0)
        model = {"model": self.block.origin.name}
        return [row | vars(x) | model for row, x in zip(rows, results, strict=True)]


def _name(tau: float | None) -> str:
    return "no block" if tau is None else f"`--tau {tau}`"


def main() -> None:
    parser = runs.parser(__doc__, "cocon")
    parser.add_argument("block", type=Path, metavar="BLOCK")
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("judge", metavar="JUDGE")
    options = runs.parse(parser)
    study = Study(options.block, options.data, options.folder, options.quick)
    study.losses()
    study.short()
    study.attribute("sentiment", SENTIMENTS, None)
    study.attribute("topic", TOPICS, options.judge)
    study.long()


if __name__ == "__main__":
    main()
