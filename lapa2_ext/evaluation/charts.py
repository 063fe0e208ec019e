"""What the figures of `compare` and `explain` have in common."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

try:
    import matplotlib
except ImportError:
    raise RuntimeError(
        'a figure needs matplotlib: run pip install ".[evaluate]" in the folder of lapa2_ext'
    ) from None
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from lapa2_ext.records.outputs import write_whole

_NOT_IN_XML = re.compile("[\0-\b\v\f\x0e-\x1f\ufffe\uffff]")


@contextlib.contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator[Any]:
    """A figure of so many inches, which is saved at the end. Its texts are never formulas."""
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        yield (figure := Figure(figsize=(width, height), layout="constrained"))
        form = path.suffix.lower().removeprefix(".")
        figure.savefig(image := io.BytesIO(), format=form, dpi=110)
    data = image.getvalue()
    write_whole(path, _NOT_IN_XML.sub("\ufffd", data.decode()).encode() if form == "svg" else data)


def label_shares(panel: Any) -> None:
    """For a share against the length, on logarithmic axes."""
    panel.set(xlabel="tokens so far (logarithmic)", ylabel="the boosted text's share (logarithmic)")
    low, high = panel.get_xlim()
    lengths = FuncFormatter(lambda x, _: f"{x:g}")
    panel.xaxis.set(
        major_formatter=lengths, minor_formatter=lengths if high < 10 * low else NullFormatter()
    )
    low, high = panel.get_ylim()
    shares = FuncFormatter(lambda y, _: f"{100 * y:g}%")
    steps = range(2, 10) if high < 5 * low else (2, 5) if high < 300 * low else ()
    panel.yaxis.set(major_formatter=shares, minor_formatter=shares if steps else NullFormatter())
    if steps:
        panel.yaxis.set_minor_locator(LogLocator(subs=steps))
    panel.grid(alpha=0.25)
