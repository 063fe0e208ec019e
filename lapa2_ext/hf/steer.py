"""`steer`: LaPA² inside the stock `generate()`."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from transformers import GenerationMixin

from lapa2_ext.control import schedules, values
from lapa2_ext.control.boosts import Boosts
from lapa2_ext.control.schedules import Schedule
from lapa2_ext.hf import call, echo, models, patches
from lapa2_ext.hf.attention import STEP
from lapa2_ext.hf.targets import Prompts, Targets

_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:]

_lock = threading.Lock()
_steered: set[int] = set()


@contextlib.contextmanager
def steer(
    model: Any,
    tokenizer: Any = None,
    *,
    prefix: str | Sequence[str | None] | None = None,
    span: tuple[int, int] | Sequence[tuple[int, int] | None] | None = None,
    alpha: float | Sequence[float | None] | None = None,
    schedule: Schedule | None = None,
    anchor: bool | Sequence[bool] = False,
    anchor_alpha: float | None = None,
    layers: Iterable[int] | None = None,
) -> Iterator[None]:
    """Within this block, `model.generate` keeps its attention on a part of the prompt.

    With neither `prefix` nor `span`, that part is a PEFT adapter's virtual tokens, or else the
    chat's system message. `prefix`, `span`, `alpha` and `anchor` also take one value for each row.

    Args:
        model: a decoder-only transformers model, or a PEFT model around one.
        tokenizer: needed to find a prefix or a system message.
        prefix: a text that each row contains.
        span: token positions (start, stop), half-open, with padding not counted.
        alpha: use the paper's rule at this strength. 0 is off.
        schedule: the rule for the bias if there is no alpha; by default `HeadFloor()`.
        anchor: boost the prompt as well: what follows the span, or a chat's last user message.
        anchor_alpha: the anchor's strength, which turns it on; by default `alpha`, or else 0.5.
        layers: the layers to bias, by number; by default, as the schedule has it.
    """
    model = models.without_compile(model)
    models.require_steerable(model)
    if prefix is not None and span is not None:
        raise ValueError("pass prefix or span, not both")
    if prefix is not None and tokenizer is None:
        raise ValueError(
            "finding a prefix needs the tokenizer: steer(model, tokenizer, prefix=...)"
        )
    implied = models.virtual_tokens(model) or getattr(tokenizer, "chat_template", None)
    if prefix is None and span is None and not implied:
        raise ValueError(
            "nothing to steer: pass prefix or span, or a tokenizer with a chat template "
            "to boost the system message"
        )
    targets = Targets(
        tokenizer,
        prefix=None if prefix is None else values.texts("prefix", prefix),
        span=None if span is None else values.spans(span),
        alpha=values.alphas(alpha),
        anchor=values.flags("anchor", anchor),
        anchor_alpha=None if anchor_alpha is None else values.number("anchor_alpha", anchor_alpha),
    )
    schedule = schedules.chosen(schedule, alpha)
    chosen = models.chosen_layers(model, layers)

    with (
        _exclusive(model),
        patches.shadowed(model, "generate", _steered_generate(model, targets, schedule, chosen)),
        patches.shadowed(model, "generate_batch", _refuse_continuous_batching),
        models.base_of(model).register_forward_pre_hook(_refuse_stray_pass, with_kwargs=True),
    ):
        yield


def require_unsteered(model: Any) -> None:
    if id(models.base_of(model)) in _steered:
        raise RuntimeError("the model is already inside a steer() block, and takes one at a time")


@contextlib.contextmanager
def _exclusive(model: Any) -> Iterator[None]:
    key = id(models.base_of(model))
    with _lock:
        require_unsteered(model)
        _steered.add(key)
    try:
        yield
    finally:
        _steered.remove(key)


def _steered_generate(
    model: Any, targets: Targets, schedule: Schedule, layers: tuple[int, ...] | None
) -> Callable[..., Any]:
    """It needs nothing from the block, so a thread that outlives the block stays steered."""
    stock = model.generate

    def plan(options: dict[str, Any]) -> call.Call:
        """It adds the echo guard to `options`."""
        call.require_supported(model, options)
        prompts, virtual = Prompts.of(model, options), models.virtual_tokens(model)
        rows = targets.boosts(prompts, virtual)
        if schedule.echo_guard:
            texts = [
                [prompts.ids_at(row, b.positions, virtual) for b in boosts if b.alpha is None]
                for row, boosts in enumerate(rows)
            ]
            options |= echo.guarded(options, targets.tokenizer, texts)
        real = torch.nn.functional.pad(prompts.real, (virtual, 0), value=True)
        return call.Call(
            model,
            Boosts.of(rows, real.to(model.device), schedule),
            layers,
            prompt_slots=real.shape[1],
            prompt_ids=0 if prompts.ids is None else prompts.ids.shape[1],
        )

    @functools.wraps(stock)
    def generate(*args: Any, **kwargs: Any) -> Any:
        positional = dict(zip(_POSITIONAL, args, strict=False))
        options = positional | kwargs
        try:
            # A call from within a call is the model drafting for itself, and gets no bias.
            with call.running(model, None if call.is_running(model) else plan(options)):
                named = {name: options[name] for name in options if name not in positional}
                return stock(*(options[name] for name in positional), **kwargs | named)
        except Exception:
            if (streamer := options.get("streamer")) is not None:
                streamer.end()  # or its reader in another thread would wait for ever
            raise

    return generate


def _refuse_stray_pass(module: Any, args: object, kwargs: dict[str, Any]) -> None:
    if STEP not in kwargs and not call.is_running(module):
        raise RuntimeError(
            "steer() biases only the model.generate() that is looked up inside its block, "
            "because that call tells where the prompt ends; run other passes outside the block"
        )


def _refuse_continuous_batching(*args: object, **kwargs: object) -> NoReturn:
    raise ValueError("generate_batch cannot be steered: continuous batching has its own attention")
