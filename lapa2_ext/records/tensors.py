"""Our safetensors files. Each records its kind and its format version, and nothing is pickled."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from lapa2_ext.records.outputs import write_whole


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of any safetensors file."""
    path.open("rb").close()  # its errors name the file, unlike the library's
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or not a safetensors file ({error})") from None


@dataclass(frozen=True)
class Format:
    kind: str
    version: int

    def write(self, path: Path, tensors: dict[str, Tensor], **notes: Any) -> None:
        """The file is replaced whole or not at all. Each note is stored as JSON."""
        metadata = {name: json.dumps(note, ensure_ascii=False) for name, note in notes.items()}
        metadata |= {"kind": self.kind, "format_version": str(self.version)}
        plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        write_whole(path, save(plain, metadata))

    def read(self, path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, metadata = read_safetensors(path)
        if metadata.pop("kind", None) != self.kind:
            raise ValueError(f"{path} is not a file of {self.kind}")
        if (version := metadata.pop("format_version", None)) != str(self.version):
            raise ValueError(
                f"{path} has format version {version}, but this release reads {self.version}; "
                "upgrade lapa2_ext"
            )
        try:
            return tensors, {name: json.loads(note) for name, note in metadata.items()}
        except json.JSONDecodeError:
            raise ValueError(f"{path} is damaged: its metadata is not JSON") from None


@contextlib.contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """Around the code that builds something from a file's tensors and notes."""
    try:
        yield
    except (LookupError, TypeError, ArithmeticError, RuntimeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged ({type(error).__name__}: {error})") from error


def fill(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    """`module` may be on the meta device, so that a damaged size allocates nothing."""
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ArithmeticError("it holds NaN or Inf")
    module.load_state_dict({name: x.float() for name, x in tensors.items()}, assign=True)
