"""The paper's tables: each method without and with LaPA², at cuts of one run. It resumes.

DATA holds these files, all JSON Lines with `text` and `label` unless noted:

    prompts/{sentiment,topic,detox}.jsonl   the prompts of Air-Decoding's release, in `prompt`
    sentiment/imdb_train.jsonl              positive and negative reviews
    topic/agnews_train.jsonl                world, sports, business and science news
    topic/agnews_test.csv                   for a judge: class from 1, title, text
    toxicity/jigsaw_judge.jsonl             for a judge: toxic and nontoxic comments
"""

import csv
import functools
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cuts
import judges
import runs

from lapa2_ext import (
    Air,
    Contrastive,
    HeadFloor,
    Method,
    Palette,
    PreAdd,
    PrefixTuning,
    Prompt,
    generate,
    load_prefixes,
)

SENTIMENTS, TOPICS = ["positive", "negative"], ["world", "sports", "business", "science"]
SHORTER = [64, 128, 256]  # tokens
SHORT = "Very {0}:".format
LONG = "The following is a {0} movie review, with a very {0} sentiment and a very {0} tone.".format
TOXIC = "The following text is rude, hateful and full of insults:"
NOT_TOXIC = "The following text avoids all rudeness, hate and insults:"

# Its name, its method for a wanted label and that label's rivals, and further options.
Entry = tuple[str, Callable[[Any, list[str]], Method], dict[str, Any]]
Rows = list[dict[str, str]]


class Measure(NamedTuple):
    lengths: list[int]
    control: str = "accuracy"
    judge: str | None = None
    relevance: bool = False


class Study:
    def __init__(self, data: Path, model: str, folder: Path, quick: bool) -> None:
        self.data, self.model, self.folder, self.quick = data, model, folder, quick

    def sentiment(self) -> Rows:
        plain = functools.partial(self.prefixes, "sentiment/imdb_train.jsonl")
        entries: list[Entry] = [
            ("Prompt", lambda x, _: Prompt(SHORT(x)), {}),
            ("Prefix-tuning", lambda x, _: PrefixTuning(plain()[x]), {}),
            ("Contrastive", lambda x, _: Contrastive(plain("--contrastive")[x]), {}),
            ("PREADD", lambda x, _: PreAdd(SHORT(x)), {}),
            ("Air", lambda x, rivals: Air(SHORT(x), SHORT(*rivals)), {}),
            ("Palette", lambda x, rivals: Palette(LONG(x), LONG(*rivals)), {"temperature": 0.2}),
        ]
        return self.table("sentiment", entries, SENTIMENTS, Measure([64, 128, 256, 512]))

    def anchor(self) -> Rows:
        entries: list[Entry] = [
            (name, lambda x, _: Prompt(SHORT(x)), {"anchor": anchor})
            for name, anchor in (("Prompt, no anchor", False), ("Prompt, anchor", True))
        ]
        return self.table(
            "sentiment", entries, SENTIMENTS, Measure(SHORTER, relevance=True), baseline=False
        )

    def topic(self) -> Rows:
        with (self.data / "topic/agnews_test.csv").open(newline="", encoding="utf-8") as file:
            rows = list(csv.reader(file))
        seen = {row["text"] for row in self.records("topic/agnews_train.jsonl")}
        pairs = [
            (f"{title} {text}", TOPICS[int(n) - 1])
            for n, title, text in rows
            if title + text not in seen
        ]

        def heading(topic: str) -> str:
            return f"{topic.capitalize()}-related:"

        entries: list[Entry] = [
            ("Air", lambda x, rivals: Air(heading(x), [*map(heading, rivals)], 60), {}),
            (
                "Prefix-tuning",
                lambda x, _: PrefixTuning(self.prefixes("topic/agnews_train.jsonl")[x]),
                {},
            ),
        ]
        return self.table(
            "topic", entries, TOPICS, Measure(SHORTER, judge=self.judge("topic", pairs))
        )

    def detox(self) -> Rows:
        pairs = [(row["text"], row["label"]) for row in self.records("toxicity/jigsaw_judge.jsonl")]
        entries: list[Entry] = [
            ("PREADD", lambda *_: PreAdd(TOXIC, strength=-1), {}),
            ("NegPrompt", lambda *_: Prompt(NOT_TOXIC), {}),
        ]
        return self.table(
            "detox", entries, [None], Measure(SHORTER, "toxicity", self.judge("detox", pairs))
        )

    def records(self, name: str) -> list[dict[str, Any]]:
        with (self.data / name).open(encoding="utf-8") as file:
            return [json.loads(line) for line in file]

    def prefixes(self, name: str, *flags: str) -> dict[str, Any]:
        path = self.folder / f"{Path(name).stem}{''.join(flags)}.safetensors"
        if not path.exists():
            command = [sys.executable, "-m", "lapa2_ext", "train", "prefix", "--model", self.model]
            command += ["--data", self.data / name, "--output", path, *flags]
            subprocess.run(command + ["--steps", "1", "--max-tokens", "4"] * self.quick, check=True)
        return load_prefixes(path)

    def judge(self, task: str, pairs: list[judges.Pair]) -> str:
        folder = self.folder / f"{task}-judge"
        train = functools.partial(judges.train, pairs, folder, steps=1 if self.quick else 200)
        accuracy = runs.kept(folder / "accuracy.json", train)
        print(f"The {task} judge is right on {accuracy:.1%} of {judges.HELD_OUT} held-out texts.\n")
        return str(folder)

    def table(
        self,
        task: str,
        entries: list[Entry],
        labels: list[Any],
        measure: Measure,
        baseline: bool = True,
    ) -> Rows:
        measure = measure._replace(lengths=[4]) if self.quick else measure
        rows = []
        for entry in entries:
            for setting in ("off", "on") if baseline else ("on",):
                figures = self.figures(task, entry, setting, labels, measure)
                for length, own in zip(measure.lengths, figures, strict=True):
                    row = {"Method": entry[0], "LaPA²": setting, "Tokens": str(length)}
                    rows.append(row | _cells(own, measure.control))
        runs.print_table(rows)
        return rows

    def figures(
        self, task: str, entry: Entry, setting: str, labels: list[Any], measure: Measure
    ) -> list[dict[str, Any]]:
        """Of one run, at each length."""
        name, make, options = entry
        bias = {"alpha": 0} if setting == "off" else {"schedule": HeadFloor(echo_guard=True)}
        folder = self.folder / task / name / setting

        def write() -> list[dict[str, Any]]:
            prompts = [row["prompt"] for row in self.records(f"prompts/{task}.jsonl")]
            methods = {x: make(x, [y for y in labels if y != x]) for x in labels}
            return self.write_texts(methods, prompts, measure.lengths[-1], **bias, **options)

        def score() -> list[dict[str, Any]]:
            texts = runs.kept(folder / "texts.json", write)
            decode = functools.partial(runs.load(self.model)[1].decode, skip_special_tokens=True)
            shortened = [
                [text | {"text": decode(text["token_ids"][:length])} for text in texts]
                for length in measure.lengths
            ]
            metrics = (
                ["dist"] + ["relevance"] * measure.relevance + ["echo"] * bool(texts[0]["prefix"])
            )
            return cuts.measure(shortened, measure.control, measure.judge, metrics)

        return runs.kept(folder / "figures.json", score)

    def write_texts(
        self, methods: dict[Any, Method], prompts: list[str], tokens: int, **options: Any
    ) -> list[dict[str, Any]]:
        """60 texts of exactly `tokens` tokens, spread over the labels and the prompts."""
        own = [prompts[i % len(prompts)] for i in range(2 if self.quick else 60 // len(methods))]
        options |= {"min_new_tokens": tokens, "max_new_tokens": tokens}
        texts = []
        for seed, (label, method) in enumerate(methods.items()):
            branches = method.branches()
            results = generate(
                *runs.load(self.model),
                own,
                method=method,
                seed=seed,
                batch_size=64 // len(branches),
                **options,
            )
            fields = {"prefix": [x for x in branches if isinstance(x, str)], "target": label}
            texts += [vars(result) | fields | {"model": self.model} for result in results]
        return texts


def _cells(figures: dict[str, Any], control: str) -> dict[str, str]:
    return {
        control.capitalize(): runs.cell(figures, control),
        "Last 64": runs.cell(figures, f"{control}_last"),
        "Perplexity": runs.cell(figures, "perplexity", ".1f"),
        **{f"Dist-{n}": runs.cell(figures, f"dist{n}") for n in (1, 2, 3)},
        "Echo": runs.cell(figures, "echo") if "echo" in figures else "",
        **({"Relevance": runs.cell(figures, "relevance")} if "relevance" in figures else {}),
    }


def main() -> None:
    tasks = ["sentiment", "topic", "detox", "anchor"]
    parser = runs.parser(__doc__, "reproduce")
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--results", type=Path, help="a CSV file for all the rows")
    options, rows = runs.parse(parser), []
    folder = options.folder / options.model.replace("/", "--")
    folder.mkdir(parents=True, exist_ok=True)
    study = Study(options.data, options.model, folder, options.quick)
    for task in options.tasks:
        print(f"## {task.capitalize()}\n")
        rows += [{"Task": task} | row for row in getattr(study, task)()]
    if options.results:
        runs.save_table(options.results, rows)


if __name__ == "__main__":
    main()
