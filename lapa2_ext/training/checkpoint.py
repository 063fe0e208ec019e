"""The state of an unfinished training run."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lapa2_ext.records.tensors import Format

_FORMAT = Format("lapa2 training state", version=1)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    run: dict[str, Any]  # all that affects the result, as JSON can hold it

    def save(self, step: int, module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        tensors = {f"weights/{name}": value for name, value in module.state_dict().items()}
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": value for name, value in state.items()}
        _FORMAT.write(self.path, tensors, step=step, run=self.run)

    def restore(self, module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """Returns the steps that were done: 0 if there is no file."""
        if not self.path.exists():
            return 0
        try:
            tensors, notes = _FORMAT.read(self.path)
            if changed := [name for name, now in self.run.items() if notes["run"].get(name) != now]:
                raise ValueError(f"{self.path} is from a run that differs in {', '.join(changed)}")
        except ValueError as error:
            raise ValueError(f"{error}; --restart discards it") from None
        groups: dict[str, dict[str, torch.Tensor]] = {}
        for key, value in tensors.items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = value
        module.load_state_dict(groups.pop("weights"))
        state = {int(index): values for index, values in groups.items()}
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        return int(notes["step"])


def digest(value: object) -> str:
    """Stands in a run's description for what is too large for it."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
