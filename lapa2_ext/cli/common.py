"""What several commands need. It imports torch only when a model loads."""

import importlib.util
import reprlib
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from lapa2_ext.jobs import processes
from lapa2_ext.records.columns import Columns, plain
from lapa2_ext.records.outputs import Input, require_writable
from lapa2_ext.records.reader import Format, Records
from lapa2_ext.records.source import STANDARD_INPUT, Record

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from lapa2_ext.summarization.summarizer import Summarizer

DEFAULT_MODEL = "openai-community/gpt2"
DEFAULT_CHAT_MODEL = "ibm-granite/granite-4.0-350m"


class DType(StrEnum):
    auto = "auto"
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


DTypeOption = Annotated[
    DType, Option(help="The precision. auto is float32 on a CPU, else the checkpoint's.")
]
DeviceOption = Annotated[str, Option(help="Where the model runs: cpu, cuda, cuda:1 and so on.")]
ModelOption = Annotated[
    str | None,
    Option(
        help=f"A Hugging Face name or a folder.  [default: {DEFAULT_MODEL}; "
        f"for chats, {DEFAULT_CHAT_MODEL}]"
    ),
]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace an existing output.")]
OutputOption = Annotated[
    Path | None, Option(help="Write the results here: as .csv or .tsv, or else as JSON Lines.")
]
ResumeOption = Annotated[bool, Option("--resume", help="Go on where --output ends.")]
PromptOption = Annotated[
    list[str] | None, Option(metavar="TEXT", help="A text to continue. Repeatable.")
]
InputOption = Annotated[
    Path | None,
    Option("--input", help="Prompts or chats in JSON Lines, JSON, CSV, TSV or text; - is stdin."),
]
FormatOption = Annotated[
    Format | None,
    Option(
        "--format", help="The input's format; csv covers TSV.  [default: by its name and content]"
    ),
]
EncodingOption = Annotated[
    str | None,
    Option(help="The input's encoding, such as cp1252.  [default: UTF-8, -16 or -32]"),
]
PromptColumnOption = Annotated[str, Option(help="The input's column with the prompts.")]
TextColumnOption = Annotated[str, Option(help="The input's column with the texts.")]
ArticleColumnOption = Annotated[str, Option(help="The input's column with the documents.")]

ALIASES = {"article": ("document", "text"), "summary": ("highlights",)}


def report(kind: str, message: object) -> None:
    print(f"{kind}: {' '.join(str(message).split())}", file=sys.stderr)


def read(
    path: Path, columns: Columns, form: Format | None, encoding: str | None, whole: bool = False
) -> Records:
    if path == STANDARD_INPUT and processes.count() > 1:
        raise ValueError("several processes cannot share standard input; give a file")
    return Records(path, columns, form, whole, encoding)


def prompt_records(
    prompts: list[str] | None,
    path: Path | None,
    column: str,
    form: Format | None,
    encoding: str | None,
    *own: str,
) -> Records | list[Record]:
    """`own` names further columns that are not passed through."""
    if path is not None and not prompts:
        optional = ("prefix", "system", "alpha", "messages", "spans", "boost", *own)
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
    name: str, device: str, dtype: DType
) -> "tuple[PreTrainedModel, PreTrainedTokenizerBase]":
    from lapa2_ext.hf.loading import choose_device, load

    quieten_loading()
    return load(name, choose_device(device), dtype.value)


def load_summarizer(name: str, device: str, dtype: DType) -> "Summarizer":
    from transformers import AutoModelForSeq2SeqLM

    from lapa2_ext.hf.loading import choose_device, load
    from lapa2_ext.summarization.summarizer import Summarizer

    quieten_loading()
    return Summarizer(*load(name, choose_device(device), dtype.value, AutoModelForSeq2SeqLM))


def require_output(output: Path | None, overwrite: bool, resume: bool, *inputs: Input) -> None:
    if resume and (output is None or overwrite):
        raise ValueError("--resume needs --output, and cannot go with --overwrite")
    if output is not None and processes.rank() == 0:
        require_writable(output, overwrite or resume, *inputs, resumable=True)


def require_extra(extra: str, module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise RuntimeError(
            f'this needs {module}: run pip install ".[{extra}]" in the folder of lapa2_ext'
        )
