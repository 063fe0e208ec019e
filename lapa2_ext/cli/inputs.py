"""The files and models that the flags name. It imports torch only when a model loads."""

import importlib.util
import reprlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lapa2_ext.cli.flags import DType
from lapa2_ext.control.messages import checked_examples
from lapa2_ext.jobs import processes
from lapa2_ext.records.columns import ROW_SETTINGS, Columns, plain
from lapa2_ext.records.outputs import FIGURES, Input, SavedAs, require_writable
from lapa2_ext.records.reader import Format, Records, messages_in
from lapa2_ext.records.source import STANDARD_INPUT, Record, Source, blaming

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from lapa2_ext.related.summarization.summarizer import Summarizer

ALIASES = {"article": ("document", "text"), "summary": ("highlights",)}


def report(kind: str, message: object) -> None:
    print(f"{kind}: {' '.join(str(message).split())}", file=sys.stderr)


def read(
    path: Path | Source,
    columns: Columns,
    form: Format | None,
    encoding: str | None,
    whole: bool = False,
) -> Records:
    if path == STANDARD_INPUT and processes.count() > 1:
        raise ValueError("several processes cannot share standard input; give a file")
    return Records(path, columns, form, whole, encoding)


def prompt_records(
    prompts: list[str] | None,
    path: Path | Source | None,
    column: str,
    form: Format | None,
    encoding: str | None,
    *own: str,
) -> Records | list[Record]:
    """`own` names further columns that are not passed through."""
    if path is not None and not prompts:
        optional = (*ROW_SETTINGS, *own)
        column = "prompt" if plain(column) == "messages" else column
        stand_in = "messages" if plain(column) == "prompt" else None
        records = read(
            path, Columns({"prompt": column}, optional, stand_in=stand_in), form, encoding
        )
        for row in records if records.format == Format.csv else ():  # such as a row of totals
            if not "".join(row.fields.get(x, "") for x in ("prompt", "prefix", "messages")).strip():
                raise ValueError(f"{row.place}: the prompt is empty; fill it, or remove the row")
        return records
    if prompts and path is None:
        return [Record({"prompt": prompt}, place="") for prompt in prompts]
    raise ValueError("give either --prompt or --input")


def examples_in(path: Path | None, encoding: str | None = None) -> tuple[dict[str, Any], ...]:
    if path is None:
        return ()
    messages = messages_in(path, encoding=encoding)
    with blaming(str(path)):
        return checked_examples("the examples", messages)


def text_in(record: Record, name: str) -> str:
    if not isinstance(text := record.fields[name], str) or not text.strip():
        raise ValueError(f"{record.place}: the {name} must be a text, not {reprlib.repr(text)}")
    return text


def whole_text(path: Path, column: str, form: Format | None, encoding: str | None) -> str:
    """A document, or the texts of all records on lines of their own.

    A corpus that was stored line by line has blank records, which are left out.
    """
    records = read(path, Columns({"text": column}), form, encoding, whole=True)
    texts = [text_in(x, "text") for x in records if str(x.fields["text"]).strip()]
    if not texts:
        raise ValueError(f"every text in {path} is empty")
    return "\n".join(texts)


def quieten_loading() -> None:
    from transformers.utils import logging

    if not sys.stderr.isatty():
        logging.disable_progress_bar()


def load_model(
    name: str, device: str, dtype: DType, heads: Path | None = None, is_interactive: bool = False
) -> "tuple[PreTrainedModel, PreTrainedTokenizerBase]":
    from lapa2_ext.hf.head_files import heads_for
    from lapa2_ext.hf.loading import choose_device, load

    quieten_loading()
    precision = "quickest" if is_interactive and dtype == DType.auto else dtype.value
    model, tokenizer = load(name, choose_device(device), precision)
    heads_for(model, heads)  # raises if they are another model's
    return model, tokenizer


def require_trainable(dtype: DType) -> None:
    if dtype == DType.int8:
        raise ValueError(
            "--dtype int8 cannot train, since it has no gradient; use bfloat16 or float32"
        )


def training_dtype(device: str, mixed_precision: bool | None) -> DType:
    from lapa2_ext.hf.loading import choose_device, has_bfloat16

    is_mixed = has_bfloat16(choose_device(device)) if mixed_precision is None else mixed_precision
    return DType.bfloat16 if is_mixed else DType.float32


def load_summarizer(name: str, device: str, dtype: DType) -> "Summarizer":
    from transformers import AutoModelForSeq2SeqLM

    from lapa2_ext.hf.loading import choose_device, load
    from lapa2_ext.related.summarization.summarizer import Summarizer

    quieten_loading()
    return Summarizer(*load(name, choose_device(device), dtype.value, AutoModelForSeq2SeqLM))


def require_output(output: Path | None, overwrite: bool, resume: bool, *inputs: Input) -> None:
    if resume and (output is None or overwrite):
        raise ValueError("--resume needs --output, and cannot go with --overwrite")
    if output is not None and processes.rank() == 0:
        require_writable(output, overwrite or resume, *inputs, resumable=True)


def require_savable(
    saved_as: SavedAs, outputs: Iterable[Path] | None, overwrite: bool, *inputs: Input
) -> None:
    for path in outputs or ():
        if saved_as.suffix_of(path) in FIGURES:
            require_extra("evaluate", "matplotlib")
        require_writable(path, overwrite, *inputs)


def save(write: Callable[[Path], None], outputs: Iterable[Path] | None) -> None:
    for path in outputs or ():
        write(path)
        print(f"wrote {path}", file=sys.stderr)


def require_extra(extra: str, module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise RuntimeError(
            f'this needs {module}: run pip install ".[{extra}]" in the folder of lapa2_ext'
        )
