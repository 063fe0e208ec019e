"""LAAM on t5-small: how well the length holds, its ablation, and the ways with long documents.

TRAIN and TEST hold records with `article` and `highlights`. The script resumes.
"""

import functools
import time
import warnings
from pathlib import Path
from typing import Any

import runs
from transformers import AutoModelForSeq2SeqLM

from lapa2_ext import evaluate, summarize
from lapa2_ext.cli import train_summarizer as defaults
from lapa2_ext.hf import loading
from lapa2_ext.records.columns import Columns
from lapa2_ext.records.reader import Records
from lapa2_ext.related.summarization import training
from lapa2_ext.related.summarization.options import DEFAULT_LONG_INPUT, LongInput
from lapa2_ext.related.summarization.summarizer import Summarizer
from lapa2_ext.training.loop import Settings
from lapa2_ext.training.run import TrainingRun

BASE = "google-t5/t5-small"
LENGTHS = [15, 20, 50, 80, None]  # None is the reference's
TRAININGS = ["LAAM", "no LBD", "no bias"]


def read(path: Path) -> list[tuple[str, str]]:
    records = Records(path, Columns({"article": "article", "summary": "highlights"}))
    return [(record.fields["article"], record.fields["summary"]) for record in records]


def load(name: str) -> tuple[Any, Any]:
    return loading.load(name, loading.choose_device(None), "float32", AutoModelForSeq2SeqLM)


def train(name: str, data: Path, folder: Path, quick: bool) -> float:
    """Each takes the same number of steps. Returns the processor's minutes."""
    start, pupil = time.process_time(), Summarizer(*load(BASE))
    pupil.is_biased = name != "no bias"
    lbd_steps = 0 if name == "no LBD" else defaults.LBD_STEPS
    steps = defaults.LBD_STEPS + defaults.STEPS - lbd_steps
    steps, lbd_steps = (1, min(lbd_steps, 1)) if quick else (steps, lbd_steps)
    settings = Settings(steps, defaults.BATCH_SIZE, defaults.LEARNING_RATE, seed=0)
    folder.mkdir(parents=True, exist_ok=True)
    training.train(TrainingRun(folder), pupil, read(data), settings, lbd_steps, None)
    return (time.process_time() - start) / 60


def write(name: str, data: Path, length: int | None, long_input: str) -> list[dict[str, Any]]:
    (model, tokenizer), (articles, references) = load(name), zip(*read(data), strict=True)
    lengths = [length or len(tokenizer.tokenize(reference)) for reference in references]
    with warnings.catch_warnings(action="ignore"):
        results = summarize(model, tokenizer, articles, length=lengths, long_input=long_input)
    return [
        {"text": x.text, "token_ids": x.token_ids, "length": n, "reference": reference}
        for x, n, reference in zip(results, lengths, references, strict=True)
    ]


def cut_off(texts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    decode = loading.load_tokenizer(BASE).decode
    return [text | {"text": decode(text["token_ids"][: text["length"]])} for text in texts]


def cells(texts: list[dict[str, Any]]) -> dict[str, str]:
    figures = evaluate(texts, metrics=["rouge", "length"], tokenizer=BASE)
    return {
        "Length error": runs.cell(figures, "length_error", ".1f"),
        "Ends a sentence": f"{figures['sentence_end']:.2f}",
        "ROUGE-1": runs.cell(figures, "rouge1", ".3f"),
        "ROUGE-2": f"{figures['rouge2']:.3f}",
        "ROUGE-L": f"{figures['rougeL']:.3f}",
    }


def main() -> None:
    parser = runs.parser(__doc__, "summaries")
    parser.add_argument("train", type=Path, metavar="TRAIN")
    parser.add_argument("test", type=Path, metavar="TEST")
    parser.add_argument("--results", type=Path, help="a CSV file for all the rows")
    parser.add_argument("--trainings", nargs="+", choices=TRAININGS, default=TRAININGS)
    options = runs.parse(parser)

    def texts(name: str, length: int | None, way: str = DEFAULT_LONG_INPUT) -> list[dict[str, Any]]:
        model = BASE if name == "untrained" else str(options.folder / name)
        path = options.folder / name / f"texts-{length}-{way}.json"
        return runs.kept(path, functools.partial(write, model, options.test, length, way))

    for name in options.trainings:
        work = functools.partial(train, name, options.train, options.folder / name, options.quick)
        minutes = runs.kept(options.folder / name / "minutes.json", work)
        print(f"{name}: trained in {minutes:.0f} minutes of processor time\n")

    def row(name: str, length: int | None, way: str = DEFAULT_LONG_INPUT) -> dict[str, str]:
        found = texts(name.partition(",")[0], length, way)
        case = {"Training": name, "Length": str(length or "reference"), "Long input": way}
        return case | cells(cut_off(found) if name.endswith("cut off") else found)

    lengths = LENGTHS[-1:] if options.quick else LENGTHS
    rows = [row(name, length) for name in [*options.trainings, "untrained"] for length in lengths]
    rows.append(row("untrained, cut off", None))
    rows += [row(options.trainings[0], None, x) for x in LongInput if x != DEFAULT_LONG_INPUT]
    runs.print_table(rows)
    if options.results:
        runs.save_table(options.results, rows)


if __name__ == "__main__":
    main()
