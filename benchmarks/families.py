"""Checks a tiny model of every causal family in transformers against an eager oracle.

With no family named, it rewrites the tables of docs/models.md. It fails if a family gives wrong
logits or crashes. A family that transformers itself cannot run at this size is listed as untested.
"""

import argparse
import collections
import contextlib
import io
import math
import re
import sys
import textwrap
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from eager_default import Chat, replacing_attention, under_default
from tiny_models import VOCABULARY, tiny, tokenizer
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import lapa2_ext
from lapa2_ext.hf import models, support

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
PROMPTS = [[1, 15, 9, 17, 42, 30, 14, 8, 27, 19, 33, 41], [1, 15, 9, 17, 45, 11, 38]]
SPAN, ALPHA, NEW, TOLERANCE = range(1, 4), 1.5, 5, 1e-3
# Under the template of `tokenizer`: a rule, an earlier turn and a question, each between markers.
TURNS = [("system", "15 9 17"), ("user", "42"), ("assistant", "30 14"), ("user", "27 19")]
CHAT_IDS = [1, 3, 15, 9, 17, 2, 4, 42, 2, 5, 30, 14, 2, 4, 27, 19, 2, 5]
CHAT = Chat([range(2, 5)], shift=7)
STOCK = {"max_new_tokens": NEW, "min_new_tokens": None, "do_sample": False, "eos_token_id": None}
STOCK |= {"suppress_tokens": None, "begin_suppress_tokens": None, "forced_eos_token_id": None}


class Wrong(Exception):
    pass


def scores_of(generate: Callable[..., object], **options: Any) -> Tensor:
    """[rows, steps, vocabulary], along one forced text."""
    seen = []

    def force(_: Tensor, scores: Tensor) -> Tensor:
        seen.append(scores.log_softmax(dim=1)[:, :VOCABULARY].clamp(min=-1e4))  # if banned
        return scores.index_fill(1, torch.tensor(20 + len(seen)), 1e9)

    generate(**STOCK, logits_processor=[force], **options)
    return torch.stack(seen, dim=1)


def stock_scores(model: Any, prompt: list[int]) -> Tensor:
    ids = torch.tensor([prompt])
    return scores_of(model.generate, input_ids=ids, attention_mask=torch.ones_like(ids))[0]


@contextlib.contextmanager
def biased_eagerly(model: Any, prompt: int) -> Iterator[None]:
    """Adds the paper's bias to the mask in the model's own eager attention, at each new token."""
    steps: list[object] = []

    def attention(
        eager: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *args: Any, **x: Any
    ) -> Any:
        length = prompt + len(steps) - 1
        bias = torch.zeros(length)
        bias[SPAN] = ALPHA * math.log(length / len(SPAN)) * (length > prompt)
        bias = bias[None, None, None, -k.shape[2] :]  # a sliding cache holds the last keys
        return eager(module, q, k, v, bias if mask is None else mask + bias, *args, **x)

    with (
        model.register_forward_pre_hook(lambda *_: steps.append(None)),
        replacing_attention(model, attention),
    ):
        yield


def require_close(case: str, found: Tensor, expected: Tensor) -> None:
    if not (error := float((found - expected).abs().max())) <= TOLERANCE:
        raise Wrong(f"{case}: off by {error:.2g}")


def check_the_default(model: Any) -> None:
    words = tokenizer()
    with under_default(model, CHAT_IDS, CHAT, [*models.attention_layers(model)]):
        expected = stock_scores(model, CHAT_IDS)
    if (expected - stock_scores(model, CHAT_IDS)).abs().max() < 5 * TOLERANCE:
        raise Wrong("the oracle cannot tell the default from no steering")
    with warnings.catch_warnings(), lapa2_ext.steer(model, words):
        warnings.filterwarnings("error", "the rotary encoding")
        require_close("the default in steer", stock_scores(model, CHAT_IDS), expected)
    messages = [{"role": role, "content": text} for role, text in TURNS]
    found = scores_of(lambda **x: lapa2_ext.generate(model, words, messages, **x))
    require_close("the default in generate", found[0], expected)


def check_sharing(model: Any) -> None:
    """Rows that share blocks of the engine's cache get what they get alone, also with guidance."""
    words = tokenizer()
    texts = [words.decode([*range(10, 46), *range(50, 50 + count)]) for count in (1, 4)]

    def scores(*own: str) -> Tensor:
        settings = {"prefix": words.decode([5, 6]), "alpha": ALPHA, "guidance": 1}
        return scores_of(lambda **x: lapa2_ext.generate(model, words, own, **settings, **x))

    if not (support.unsupported_reason(model) or support.unsupported_length(model, 48)):
        require_close("a shared prefix", scores(*texts), torch.cat([*map(scores, texts)]))


def check(model: Any, plain: Tensor) -> None:
    def steered(**settings: Any) -> Tensor:
        with lapa2_ext.steer(
            model, spans=[lapa2_ext.Span(positions=(SPAN.start, SPAN.stop))], **settings
        ):
            return stock_scores(model, PROMPTS[0])

    require_close("the bias off", steered(alpha=0), plain)
    expected = []
    for prompt in PROMPTS:
        with biased_eagerly(model, len(prompt)):
            expected.append(stock_scores(model, prompt))
    if (expected[0] - plain).abs().max() < 5 * TOLERANCE:
        raise Wrong("the oracle cannot tell biased from unbiased")
    require_close("steer", steered(alpha=ALPHA), expected[0])
    check_the_default(model)
    check_sharing(model)

    words = tokenizer()
    texts = [words.decode(prompt[SPAN.stop :]) for prompt in PROMPTS]
    settings = {"prefix": words.decode(PROMPTS[0][1 : SPAN.stop]), "alpha": ALPHA}
    settings["batch_size"] = len(texts)  # which allows a batch for each, if they cannot be padded
    found = scores_of(lambda **x: lapa2_ext.generate(model, words, texts, **settings, **x))
    if len(found) == 1:  # the rows ran one after the other
        found = scores_of(lambda **x: lapa2_ext.generate(model, words, texts[1], **settings, **x))
        expected = expected[1:]
    require_close("generate, padded", found, torch.stack(expected))


def outcome(family: str, verbose: bool = False) -> tuple[str, str]:
    """The verdict and its cause."""
    try:
        model = tiny(family)
        plain = stock_scores(model, PROMPTS[0])
    except Exception as error:
        if verbose:
            traceback.print_exc(-4)
        return "untested", repr(error)
    try:
        check(model, plain)
    except Wrong as error:
        return "wrong", str(error)
    except Exception as error:
        if refusal := re.search(r"cannot be steered: (.*)|is (an encoder-decoder)", str(error)):
            return "refused", refusal[1] or f"it is {refusal[2]}"
        if verbose:
            traceback.print_exc(-4)
        return "crashes", repr(error)
    return "works", ""


def tables(outcomes: dict[str, tuple[str, str]]) -> str:
    groups = collections.defaultdict(list)
    for family, (verdict, cause) in outcomes.items():
        groups[verdict, cause if verdict == "refused" else ""].append(family)
    lines = [f"These are the results with transformers {transformers.__version__}.", ""]
    lines += ["| Result | Count | Families |", "|---|---|---|"]
    for (verdict, cause), names in sorted(groups.items(), key=lambda x: (x[0][0] != "works", x)):
        result = verdict.capitalize() + (f", because {cause}" if cause else "")
        lines.append(f"| {result} | {len(names)} | {', '.join(names)} |")
    return "\n".join(lines)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="only these, and with tracebacks")
    parser.add_argument("--page", type=Path, default=PAGE, help="whose last section is rewritten")
    options, outcomes = parser.parse_args(), {}
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for family in options.families or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        with contextlib.redirect_stdout(io.StringIO()):  # some models print
            verdict, cause = outcomes[family] = outcome(family, bool(options.families))
        print(family, verdict, textwrap.shorten(cause, 200), sep="\t", flush=True)
    if not options.families:
        text, heading, _ = options.page.read_text().partition("## Every family\n")
        options.page.write_text(f"{text}{heading}\n{tables(outcomes)}\n")
    counts = collections.Counter(verdict for verdict, _ in outcomes.values())
    print(dict(counts))
    sys.exit(bool(counts["wrong"] or counts["crashes"]))


if __name__ == "__main__":
    main()
