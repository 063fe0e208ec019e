"""Where output may go, which a command asks before a model loads, and how it gets there whole."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lapa2_ext.records.source import STANDARD_INPUT

Input = Path | str | None  # a file or a folder that the job reads, or a model's name

FIGURES = (".png", ".svg", ".pdf")

_OF_A_MODEL = re.compile(
    r"(\w+_)?(config|tokenizer|model)([-.].+)?\.(json|safetensors|bin|model)|\w+\.model"
    r"|vocab\.\w+|merges\.txt|chat_template\.\w+|(special|added)_tokens\w*\.json"
)


class SavedAs(NamedTuple):
    """The formats in which something can be saved."""

    what: str
    suffixes: tuple[str, ...]

    def suffix_of(self, path: Path) -> str:
        if (suffix := path.suffix.lower()) not in self.suffixes:
            known = ", ".join(self.suffixes)
            raise ValueError(f"{self.what} is saved as {known}, and not as {path}")
        return suffix


def write_whole(path: Path, data: bytes) -> None:
    """A former file is replaced whole or not at all."""
    if path.exists() and not path.is_file():  # a pipe or a device
        path.write_bytes(data)
        return
    path = path.resolve()
    with drafts_for(path.parent) as drafts:
        (drafts / path.name).write_bytes(data)


@contextlib.contextmanager
def drafts_for(folder: Path) -> Iterator[Path]:
    """A temporary folder. Once all its files are on the disk, they replace those of `folder`."""
    with tempfile.TemporaryDirectory(".partial", ".", folder) as drafts:
        yield Path(drafts)
        files = {x: folder / x.relative_to(drafts) for x in Path(drafts).rglob("*") if x.is_file()}
        for draft, path in files.items():
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                shutil.copymode(path, draft)
        for draft, path in files.items():
            draft.replace(path)


def require_writable(path: Path, overwrite: bool, *inputs: Input, resumable: bool = False) -> None:
    if path.is_dir():
        raise ValueError(f"the output {path} is a folder")
    _require_place(path, inputs)
    if not overwrite and path.is_file() and path.stat().st_size:
        resume = "--resume to go on with it, or " * resumable
        raise ValueError(f"{path} already exists; pass {resume}--overwrite to replace it")


def require_folder(path: Path, overwrite: bool, *inputs: Input) -> None:
    """For a model."""
    if path.exists() and not path.is_dir():
        raise ValueError(f"the output {path} is a file, not a folder")
    _require_place(path, inputs)
    for file in _files_of(path):
        _require_place(file, inputs)
    if path.exists() and any(path.iterdir()) and not overwrite:
        raise ValueError(f"{path} is not empty; pass --overwrite to replace the model in it")


def _require_place(path: Path, inputs: tuple[Input, ...]) -> None:
    """A link, or another spelling of a path, is the same file."""
    if not path.parent.is_dir():
        raise ValueError(f"the output's folder {path.parent} does not exist")
    for given in map(Path, filter(None, inputs)) if path.is_file() or path.is_dir() else ():
        files = [Path("/dev/stdin")] if given == STANDARD_INPUT else [given, *_files_of(given)]
        if any(os.path.exists(file) and path.samefile(file) for file in files):  # noqa: PTH110
            raise ValueError(f"the output {path} is an input of this job; choose another")


def _files_of(model: Path) -> list[Path]:
    return [x for x in model.glob("*") if _OF_A_MODEL.fullmatch(x.name)]
