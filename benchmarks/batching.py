"""How much of the engine's work is used on a job of ordinary questions, and how the time to a
`Chat`'s first token grows from its second turn to its twentieth."""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import harness
import runs

import lapa2_ext

SYSTEM = "You are a helpful assistant. Answer in a friendly tone."
QUESTIONS, NEW_TOKENS = 48, 128
TURNS, REPLY_TOKENS, CHATS = 20, 64, 2


def job(model: Any, tokenizer: Any, questions: list[str], tokens: int) -> dict[str, float]:
    """A token is used if it belongs to a reply, or is read for a prompt and is no padding."""
    computed, padding = [], []

    def count(_: object, args: object, inputs: dict[str, Any]) -> None:
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        computed.append(ids.shape)
        padding.append(int((mask[:, -ids.shape[1] :] == 0).sum()))

    results: list[lapa2_ext.Result] = []
    options = {"chat": True, "do_sample": False, "max_new_tokens": tokens}
    lapa2_ext.generate(model, tokenizer, questions[:2], **options | {"max_new_tokens": 2})
    with model.register_forward_pre_hook(count, with_kwargs=True):
        seconds = harness.seconds(
            lambda: results.extend(lapa2_ext.generate(model, tokenizer, questions, **options)),
            model.device.type,
        )
    written = sum(len(result.token_ids) for result in results)
    fed = sum(min(len(result.token_ids), tokens - 1) for result in results)
    read = sum(rows * width for rows, width in computed if width > 1) - sum(padding)
    total = sum(rows * width for rows, width in computed)
    return {"computed": total, "used": (read + fed) / total, "tokens a second": written / seconds}


class Stopwatch:
    """A streamer. It gets the prompt, and then each token."""

    def __init__(self) -> None:
        self.start, self.times = time.perf_counter(), list[float]()

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter() - self.start)

    def end(self) -> None:
        pass


def chat(model: Any, tokenizer: Any, questions: list[str], tokens: int) -> dict[str, float]:
    """The last turn of each chat repeats its second, so that both read a message of one length."""
    early, late, steps = [], [], []
    for first in range(CHATS):
        talk = lapa2_ext.Chat(model, tokenizer, system=SYSTEM, do_sample=False)
        own, watches = [questions[(first + i) % len(questions)] for i in range(TURNS - 1)], []
        for question in (*own, own[1]):
            watches.append(Stopwatch())
            talk.send(question, min_new_tokens=tokens, max_new_tokens=tokens, streamer=watches[-1])
        early.append(watches[1].times[1])
        late.append(watches[-1].times[1])
        steps += [(x.times[-1] - x.times[1]) / (tokens - 1) for x in watches]
    at_first, at_last = map(statistics.median, (early, late))
    return {
        "ms at turn 2": 1000 * at_first,
        "ms at the last": 1000 * at_last,
        "ratio": at_last / at_first,
        "tokens a second": 1 / statistics.median(steps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="JSON Lines with the field prompt")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--only", choices=["job", "chat"])
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to rehearse the run")
    options, table = parser.parse_args(), harness.Table()
    lines = options.questions.read_text(encoding="utf-8").splitlines()
    questions = [json.loads(line)["prompt"] for line in lines[: 4 if options.quick else QUESTIONS]]
    for work, tokens in ((job, NEW_TOKENS), (chat, REPLY_TOKENS)):
        if options.only in (None, work.__name__):
            table.add(work(*runs.load(options.model), questions, 2 if options.quick else tokens))


if __name__ == "__main__":
    main()
