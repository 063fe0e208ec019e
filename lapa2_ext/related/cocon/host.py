"""A frozen model, seen as the layers below the block and those above it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lapa2_ext.hf import models, support

Edit = Callable[[Tensor], Tensor]  # on states, [rows, tokens, width]


class _Reached(Exception):
    """Ends a pass at the block, and carries the states there."""


class Host:
    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, layer: int | None
    ) -> None:
        """The block stands after `layer` layers; by default, a third of them."""
        self.model, count = model, models.text_config(model).num_hidden_layers
        if reason := support.unsupported_reason(model):
            raise ValueError(f"CoCon needs a GPT-2 or Llama-style model, but {reason}")
        self.layer = max(round(count / 3), 1) if layer is None else layer
        if not 0 < self.layer < count:
            raise ValueError(f"the block must stand inside the {count} layers, not after {layer}")
        lists = (x for x in model.modules() if isinstance(x, nn.ModuleList) and len(x) == count)
        self._above = next(lists)[self.layer]
        self.width: int = models.text_config(model).hidden_size
        self.head: Tensor = model.get_output_embeddings().weight
        if self.head.shape[1] != self.width:
            raise ValueError("CoCon needs a model whose head is as wide as its layers")
        # A text's first state is an attention sink that says nothing, so no word should be there.
        starts = (tokenizer.bos_token_id, tokenizer.eos_token_id, 0)
        self.start: int = next(token for token in starts if token is not None)

    @contextlib.contextmanager
    def editing(self, edit: Edit) -> Iterator[None]:
        def hook(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            return edit(arguments[0]), *arguments[1:]

        with self._above.register_forward_pre_hook(hook):
            yield

    def lower(self, embeddings: Tensor) -> Tensor:
        """The states at the block of texts that pass on their own."""
        start = self.embed([[self.start]] * len(embeddings))
        return self.states(torch.cat([start, embeddings], dim=1), use_cache=False)[:, 1:]

    def states(self, embeddings: Tensor, **inputs: Any) -> Tensor:
        def stop(states: Tensor) -> Tensor:
            raise _Reached(states)

        try:
            with self.editing(stop):
                self.model(inputs_embeds=embeddings, **inputs)
        except _Reached as reached:
            states: Tensor = reached.args[0]
            return states
        raise RuntimeError("the model skipped the layer above the block")

    def logits(self, embeddings: Tensor, last: int, **inputs: Any) -> Tensor:
        """float32, of the `last` positions."""
        # For a slice in place of these indices, torch would copy a frozen head for each row.
        kept = torch.arange(-last, 0, device=embeddings.device)
        out = self.model(inputs_embeds=embeddings, logits_to_keep=kept, **inputs)
        logits: Tensor = out.logits[:, -last:].float()
        return logits

    def embed(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Padded on the right."""
        width = max(map(len, rows))
        ids = [[*row, *[self.start] * (width - len(row))] for row in rows]
        table = self.model.get_input_embeddings()
        embeddings: Tensor = table(torch.tensor(ids, device=self.model.device))
        return embeddings
