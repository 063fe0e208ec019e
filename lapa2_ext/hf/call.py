"""One call of the stock `generate()`, under a bias.

`generate()` builds the inputs of each pass over its own sequence, and of no other pass, with
`prepare_inputs_for_generation`. That is where a pass gets its `Step`. Everything is derived from
the sequence's length, so chunked prefill, drafts that are taken back and `use_cache=False` need no
case of their own.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lapa2_ext.control.boosts import Boosts
from lapa2_ext.hf import models, patches
from lapa2_ext.hf.attention import STEP, Step
from lapa2_ext.hf.fading import Fading

_UNSUPPORTED = {
    "token_healing": "it tokenizes the prompt again, which moves the span",
    "custom_generate": "a custom loop may run passes that steering never sees",
}


def require_supported(model: Any, options: dict[str, Any]) -> None:
    for name, reason in _UNSUPPORTED.items():
        if models.generation_setting(model, options, name):
            raise ValueError(f"{name} cannot be steered: {reason}")
    if models.generation_setting(model, options, "cache_implementation") == "paged":
        raise ValueError(
            "a paged cache cannot be steered: continuous batching has its own attention"
        )


class Call:
    """Makes the Step of each pass, and checks that the model used it."""

    def __init__(
        self,
        model: Any,
        boosts: Boosts,
        layers: tuple[int, ...] | None,
        prompt_slots: int,
        prompt_ids: int,
    ) -> None:
        """`prompt_ids` is the width of `input_ids`. It falls short of `prompt_slots` by any
        virtual tokens, embeddings or tokens that only the cache holds."""
        self._name = type(models.base_of(model)).__name__
        self._config_wants_weights = models.text_config(model).output_attentions
        self._layer_count = models.text_config(model).num_hidden_layers
        self._boosts, self._layers = boosts, layers
        self._prompt_slots, self._prompt_ids = prompt_slots, prompt_ids
        self._narrowest = min(filter(None, models.layer_windows(model)), default=None)
        self._fading = Fading(model, boosts, layers)
        self._last: tuple[Step, int] | None = None

    def step(self, sequence: Tensor, inputs: dict[str, Any]) -> Step:
        """For a pass with these `inputs` over the end of `sequence`."""
        if self._last is not None:
            self.check_last_step()
        embeds = inputs.get("inputs_embeds")
        rows, queries = (inputs["input_ids"] if embeds is None else embeds).shape[:2]
        if rows != len(self._boosts.spans):
            self._boosts = self._boosts.repeat(rows // len(self._boosts.spans))
        boosts, device = self._boosts, self._boosts.spans.device

        generated = max(sequence.shape[1] - self._prompt_ids, 0)  # a chunk of the prompt gives 0
        end = self._prompt_slots + generated
        bias = feedback = None
        if generated and not boosts.idle:
            numbers = torch.arange(generated - queries + 1, generated + 1, device=device)
            bias, feedback = boosts.bias(numbers), boosts.feedback(numbers)
            self._fading.warn_once(end)
        # Several queries share one key mask only while no window has begun to slide.
        one_mask = queries == 1 or self._narrowest is None or end <= self._narrowest
        step = Step(
            spans=boosts.spans,
            bias=bias,
            end=torch.full((rows,), end, dtype=torch.int32, device=device),
            layers=self._layers,
            decoding=one_mask and queries <= generated,
            wants_weights=bool(inputs.get("output_attentions", self._config_wants_weights)),
            feedback=feedback,
            layer_count=self._layer_count,
        )
        self._last = (step, end)
        return step

    def check_last_step(self) -> None:
        if self._last is None:
            raise RuntimeError(f"{self._name} cannot be steered: it prepares its inputs elsewhere")
        step, end = self._last
        step.require_used(self._name)
        keys = min(keys for _, keys in step.seen)
        if step.bias is not None and keys < min(end, self._narrowest or end):
            raise RuntimeError(
                f"the cache holds {keys} of {end} tokens, so the span cannot be located in it; "
                "a cache that evicts or compresses tokens cannot be steered"
            )


class _Running(threading.local):
    """This thread's call for each model that is generating. None: its passes get no bias."""

    def __init__(self) -> None:
        self.calls: dict[int, Call | None] = {}


_running = _Running()


def is_running(model: Any) -> bool:
    return id(models.base_of(model)) in _running.calls


@contextlib.contextmanager
def running(model: Any, call: Call | None) -> Iterator[None]:
    """Bias what `model.generate` does in this thread. Other threads may run calls of their own."""
    base = models.base_of(model)
    # For a soft prompt, PEFT puts its own method in the place of the base model's at each call.
    owner = model if models.virtual_tokens(model) else base
    name = "prepare_inputs_for_generation"
    outer = _running.calls

    def patch() -> contextlib.AbstractContextManager[None]:
        return patches.shadowed(owner, name, _adding_steps(getattr(owner, name), id(base)))

    with patches.our_attention(model), patches.shared(owner, name, patch):
        _running.calls = {**outer, id(base): call}
        try:
            yield
        finally:
            _running.calls = outer
    if call is not None:
        call.check_last_step()


def _adding_steps(prepare: Callable[..., dict[str, Any]], key: int) -> Callable[..., Any]:
    @functools.wraps(prepare)  # generate() reads the signature
    def prepare_with_step(input_ids: Tensor, *args: Any, **kwargs: Any) -> dict[str, Any]:
        inputs = prepare(input_ids, *args, **kwargs)
        if (call := _running.calls.get(key)) is not None:
            inputs[STEP] = call.step(input_ids, inputs)
        return inputs

    return prepare_with_step
