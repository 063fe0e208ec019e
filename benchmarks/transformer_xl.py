"""Transformer-XL against gzip, by the length of its memory, and against a sliding window."""

import argparse
import gzip
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import runs
import torch

from lapa2_ext.related.transformer_xl.model import TransformerXL
from lapa2_ext.related.transformer_xl.scoring import bits_per_byte

ATTENTION, REPEATS = 800, 20


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@torch.inference_mode()
def speed(model: TransformerXL, text: bytes) -> None:
    """A window's pass gives one byte. A segment's gives them all, each with a full memory."""
    ids, segment = torch.tensor([[*text[: ATTENTION + model.shape.segment]]]), model.shape.segment
    _, memory = model(ids[:, :ATTENTION], None)
    window = seconds(lambda: model(ids[:, :ATTENTION], None))
    recurrent = seconds(lambda: model(ids[:, ATTENTION:], memory)) / segment
    print(
        f"At an attention length of {ATTENTION}, on {torch.get_num_threads()} threads, a byte "
        f"takes {recurrent * 1e3:.3f} ms, and {window * 1e3:.1f} ms with a sliding window: "
        f"{window / recurrent:.0f} times as long.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="DIR", help="from `lapa2 train xl`")
    parser.add_argument("text", type=Path, metavar="TEXT", help="which it was not trained on")
    options = parser.parse_args()
    model, text = TransformerXL.load(options.model), options.text.read_bytes()
    speed(model, text)
    bits = {"gzip -9": 8 * len(gzip.compress(text, 9)) / len(text)}
    bits |= {f"`--mem-len {n}`": bits_per_byte(model, text, n) for n in (0, 256, ATTENTION)}
    runs.print_table([{"Setting": name, "Bits per byte": f"{x:.3f}"} for name, x in bits.items()])


if __name__ == "__main__":
    main()
