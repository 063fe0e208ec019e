"""One call of the stock `generate()`, under a bias.

`generate()` builds the inputs of each pass over its own sequence, and of no other pass, with
`prepare_inputs_for_generation`. That is where a pass gets its `ForwardContext`. Everything is
derived from the sequence's length, so drafts that are taken back and `use_cache=False` need no case
of their own.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lapa2_ext import overrides
from lapa2_ext.attention.layers import Layers
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.hf import guidance, kept_cache, models, patches, support
from lapa2_ext.hf.context import CONTEXT, ForwardContext, tracking
from lapa2_ext.hf.cpu_layers import cpu_layers
from lapa2_ext.hf.masks import LazyMask
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.preallocation import preallocated
from lapa2_ext.hf.tables import span_table
from lapa2_ext.hf.windows import WindowWarning, layer_windows
from lapa2_ext.ops.inputs import MAX_DECODE_QUERIES
from lapa2_ext.prompts.requests import Request


class GenerateCall:
    """Makes the context of each pass, and checks that the model used it."""

    def __init__(
        self, model: Model, table: SpanTable, prompt_ids: int, options: dict[str, Any]
    ) -> None:
        """`prompt_ids` is the width of `input_ids`. It falls short of the table's slots by any
        virtual tokens, embeddings or tokens that only the cache holds."""
        if table.is_guided:
            support.require_guidable(model)
        self.is_guided = table.is_guided
        self._name = type(models.base_of(model)).__name__
        self._config_wants_weights = models.text_config(model).output_attentions
        self._table, self._prompt_ids = table, prompt_ids
        self._chunked = bool(models.generation_setting(model, options, "prefill_chunk_size"))
        base = models.base_of(model)  # a lazy mask cannot enter a compiled graph
        self._may_compile = self._chunked or "forward" in vars(base) or base._compiled_call_impl
        self._narrowest = min(filter(None, layer_windows(model).values()), default=None)
        self._window_warning = WindowWarning(model)
        self._last: tuple[ForwardContext, int] | None = None
        self._base = base
        # Beams copy the cache at each step, so a buffer would only double it.
        self._wants_room = (models.generation_setting(model, options, "num_beams") or 1) == 1
        self.patches = contextlib.ExitStack()  # to be closed when the call ends

    def context(self, sequence: Tensor, inputs: dict[str, Any]) -> ForwardContext:
        """For a pass with these `inputs` over the end of `sequence`."""
        if self._last is not None:
            self.check_last_pass()
        embeds = inputs.get("inputs_embeds")
        rows, queries = (inputs["input_ids"] if embeds is None else embeds).shape[:2]
        if rows != len(self._table.slots):
            self._table = self._table.repeat(rows // len(self._table.slots))

        generated = max(sequence.shape[1] - self._prompt_ids, 0)  # a chunk of the prompt gives 0
        end = self._table.lengths.shape[1] + generated
        if self._chunked and not generated:
            end = int(inputs[models.CACHE].get_seq_length()) + queries
        if self._may_compile and (mask := inputs.get("attention_mask")) is not None:
            inputs["attention_mask"] = tree_map_only(LazyMask, LazyMask.built, mask)
        kv_len = self._table.slots.new_full((rows,), end)
        if generated:
            self._window_warning.check(self._table, kv_len)
        # Several queries share one key mask only while no window has begun to slide.
        one_mask = queries == 1 or self._narrowest is None or end <= self._narrowest
        decoding = one_mask and queries <= min(generated, MAX_DECODE_QUERIES)
        decoding &= bool(self._table.schedules)
        if self._table.schedules and not self._may_compile:
            self._tune(inputs.get(models.CACHE) if decoding else None)
        metadata = self._table.metadata(kv_len, queries, decoding, in_prompt=not generated, end=end)
        weights = bool(inputs.get("output_attentions", self._config_wants_weights))
        context = ForwardContext.of(
            self._table, metadata, wants_weights=weights, keywords=(*inputs,)
        )
        self._last = context, end
        return context

    def _tune(self, cache: object) -> None:
        if self._last is None:
            self.patches.enter_context(cpu_layers(self._base))
        if cache is not None and self._wants_room:
            self._wants_room = False
            self.patches.enter_context(preallocated(cache))

    def check_last_pass(self) -> None:
        if self._last is None:
            raise RuntimeError(f"{self._name} cannot be steered: it prepares its inputs elsewhere")
        context, end = self._last
        context.trace.require_used(self._name, self._table)
        keys = min(keys for _, keys in context.trace.keys)
        metadata = context.metadata
        is_biased = metadata.has_bias or metadata.gains or metadata.loops or self.is_guided
        if is_biased and keys < min(end, self._narrowest or end):
            raise RuntimeError(
                f"the cache holds {keys} of {end} tokens, so the span cannot be located in it; "
                "a cache that evicts or compresses tokens cannot be steered"
            )


class _Running(threading.local):
    """This thread's call for each model that is generating. None: its passes get no bias."""

    def __init__(self) -> None:
        self.calls: dict[int, GenerateCall | None] = {}


_running = _Running()


def is_running(model: Model) -> bool:
    return id(models.base_of(model)) in _running.calls


def run_stock(
    model: Model,
    requests: Sequence[Request],
    layers: Layers,
    prompts: tuple[Tensor, Tensor],
    options: dict[str, Any],
    generate: Callable[[], Any],
) -> Any:
    """Calls `generate`, which runs the stock loop with these options, under the requests' bias.

    `prompts` has the ids of the last slots, and the attention mask of all.
    """
    ids, mask = prompts
    mask = torch.nn.functional.pad(mask, (models.virtual_tokens(model), 0), value=True)
    table = span_table(model, requests, mask.to(models.device_of(model)), layers)
    contents = kept_cache.Contents.of(model, requests, layers, mask, ids)
    kept_cache.make_current(model, options, contents)
    steering = support.masking_padding(model)
    if table.schedules or is_running(model):
        steering = running(model, GenerateCall(model, table, ids.shape[1], options))
    with steering:
        out = generate()
    kept_cache.leave_note(model, options, out, contents)
    return out


@contextlib.contextmanager
def running(model: Model, call: GenerateCall | None) -> Iterator[None]:
    """Bias what `model.generate` does in this thread. Other threads may run calls of their own."""
    base = models.base_of(model)
    # For a soft prompt, PEFT puts its own method in the place of the base model's at each call.
    owner = model if models.prompt_adapter(model) else base
    name = "prepare_inputs_for_generation"
    outer = _running.calls

    def patch() -> contextlib.ExitStack:
        return overrides.Override(_adding_context(getattr(owner, name), id(base))).on(owner, name)

    guiding = guidance.guiding(base) if call and call.is_guided else contextlib.nullcontext()
    with (
        patches.our_attention(model),
        overrides.shared(owner, name, patch),
        overrides.shared(base, CONTEXT, functools.partial(tracking, base)),
        support.masking_padding(model),
        guiding,
        call.patches if call else contextlib.nullcontext(),
    ):
        _running.calls = {**outer, id(base): call}
        try:
            yield
        finally:
            _running.calls = outer
    if call is not None:
        call.check_last_pass()


@contextlib.contextmanager
def ending_on_error(streamer: Any) -> Iterator[None]:
    """Otherwise its reader in another thread would wait for ever."""
    try:
        yield
    except BaseException:
        if streamer is not None:
            streamer.end()
        raise


def _adding_context(prepare: Callable[..., dict[str, Any]], key: int) -> Callable[..., Any]:
    @functools.wraps(prepare)  # generate() reads the signature
    def prepare_with_context(input_ids: Tensor, *args: Any, **kwargs: Any) -> dict[str, Any]:
        inputs = prepare(input_ids, *args, **kwargs)
        if (call := _running.calls.get(key)) is not None:
            inputs[CONTEXT] = call.context(input_ids, inputs)
        return inputs

    return prepare_with_context
