"""Training a summariser: first on the length-balanced extracts, then on the real pairs."""

import dataclasses
import functools
import random
from collections.abc import Sequence
from pathlib import Path

from lapa2_ext.hf import origins
from lapa2_ext.records.outputs import drafts_for
from lapa2_ext.related.summarization.balanced import Pair, balanced, source_of
from lapa2_ext.related.summarization.learner import SummaryLearner
from lapa2_ext.related.summarization.summarizer import Summarizer
from lapa2_ext.training import loop
from lapa2_ext.training.checkpoint import digest
from lapa2_ext.training.run import TrainingRun


def train(
    run: TrainingRun,
    summarizer: Summarizer,
    texts: Sequence[tuple[str, str]],
    settings: loop.Settings,
    lbd_steps: int,
    mixed_precision: bool | None,
) -> None:
    """`texts` are articles with their summaries, and `settings.steps` the steps on those."""
    choices = {**vars(settings), "lbd_steps": lbd_steps}
    if summarizer.is_biased:
        summarizer.write_note(**choices)
    sources = {"data": digest(texts), "model": digest(origins.origin_of(summarizer.model).weights)}
    first, second = (run.checkpoint(choices | sources, stage) for stage in (".lbd", ".pairs"))
    learner, accelerator, say = (
        SummaryLearner(summarizer, mixed_precision),
        run.accelerator,
        run.say,
    )

    def some(steps: int) -> list[tuple[str, str]]:
        """No more than so many steps can use."""
        count = min(2 * steps * settings.batch_size, len(texts))
        return random.Random(settings.seed).sample(texts, count)

    pairs = [
        Pair(source_of(summarizer, article), summarizer.encode(summary))
        for article, summary in some(settings.steps)
    ]
    if (longest := max(len(pair.summary) for pair in pairs)) > summarizer.longest_summary:
        raise ValueError(
            f"a summary has {longest} tokens; the model's limit is {summarizer.longest_summary}"
        )
    if cut := sum(len(pair.source) == summarizer.room for pair in pairs):
        say(f"{cut} of {len(pairs)} articles are cut to the window of {summarizer.window} tokens")
    if lbd_steps and not second.path.exists():
        if not (extracts := balanced(summarizer, some(lbd_steps))):
            raise ValueError("no sentence of an article shares a word with its summary")
        say(f"first on {len(extracts)} length-balanced extracts")
        loop.train(
            accelerator, learner, extracts, dataclasses.replace(settings, steps=lbd_steps), first
        )
    say(f"now on {len(pairs)} real pairs")
    gentler = dataclasses.replace(settings, learning_rate=settings.learning_rate / 2)
    loop.train(accelerator, learner, pairs, gentler if lbd_steps else settings, second)
    run.finish(functools.partial(_save, summarizer))


def _save(summarizer: Summarizer, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with drafts_for(folder) as drafts:
        summarizer.model.save_pretrained(drafts)
        summarizer.tokenizer.save_pretrained(drafts)
