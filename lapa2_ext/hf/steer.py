"""`steer` and `steered`: LaPA² inside the stock `generate()`."""

import contextlib
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedTokenizerBase

from lapa2_ext import overrides
from lapa2_ext.attention.metadata import Layers
from lapa2_ext.attention.table import SpanTable
from lapa2_ext.control.schedules import Schedule
from lapa2_ext.control.spans import Spans
from lapa2_ext.control.steering import Never, Steering
from lapa2_ext.hf import call, kept_cache, loading, models, support
from lapa2_ext.hf.context import CONTEXT
from lapa2_ext.hf.head_files import HeadsFile, heads_for
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.rotations import rotations_of
from lapa2_ext.hf.twin import twin_of
from lapa2_ext.prompts import guards
from lapa2_ext.prompts.requests import RequestBuilder

_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:]
_Plan = tuple[call.GenerateCall, kept_cache.Contents]

_steered: weakref.WeakSet[Model] = weakref.WeakSet()


@contextlib.contextmanager
def steer(
    model: Model,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    spans: Spans = None,
    boost: float | Sequence[float] = 1.0,
    guidance: float | Sequence[float] = 0.0,
    never: Never = None,
    heads: HeadsFile | None = None,
    prefix: str | Sequence[str | None] | None = None,
    alpha: float | Sequence[float | None] | None = None,
    schedule: Schedule | None = None,
    anchor: bool | Sequence[bool] = False,
    anchor_alpha: float | None = None,
    layers: Iterable[int] | None = None,
) -> Iterator[None]:
    """Within this block, `model.generate` keeps its attention on parts of the prompt.

    With none named, it boosts a PEFT adapter's virtual tokens, or else the chat's system message.
    `spans`, `boost`, `guidance`, `prefix`, `alpha` and `anchor` also take one value a row.

    Args:
        model: a decoder-only transformers model, or a PEFT model around one.
        tokenizer: needed to find a text or a system message.
        spans: the `Span`s or texts to boost.
        boost: multiplies every bias. 0 is off, and a negative one suppresses.
        guidance: also favour the tokens that the spans make likelier, by this much. Try 1.
        never: texts that may not appear in a reply, in any case.
        heads: a file from `lapa2 calibrate`, to use in the place of the default.
        prefix: one text to boost, in the place of `spans`. A match of whole words comes first.
        alpha: use the paper's rule at this strength. 0 is off.
        schedule: the rule for the spans that have none, if there is no alpha.
        anchor: boost the prompt as well: a chat's last user message, or what follows the spans.
        anchor_alpha: the anchor's strength, which turns it on; by default `alpha`, or else 0.5.
        layers: the layers to bias, by number; by default, as the schedule has it.
    """
    settings: dict[str, Any] = {
        "spans": spans,
        "boost": boost,
        "guidance": guidance,
        "never": never,
    }
    settings |= {"prefix": prefix, "alpha": alpha, "schedule": schedule}
    settings |= {"anchor": anchor, "anchor_alpha": anchor_alpha}
    with install(models.without_compile(model), tokenizer, heads=heads, layers=layers, **settings):
        yield


def steered(
    model: Model, tokenizer: PreTrainedTokenizerBase | None = None, **settings: Any
) -> Model:
    """A model whose `generate` is steered for good, with the settings of `steer`.

    It shares the weights, and changes nothing in `model`. Any number of them can generate at once,
    in threads or in pipelines.
    """
    inspect.signature(steer).bind(model, tokenizer, **settings)
    models.base_of(model)  # names the cause, if it is no model
    twin = twin_of(models.without_compile(model))
    install(twin, tokenizer, **settings)
    return twin


def install(
    model: Model,
    tokenizer: PreTrainedTokenizerBase | None,
    heads: HeadsFile | None = None,
    layers: Iterable[int] | None = None,
    **settings: Any,
) -> contextlib.ExitStack:
    """Steers `model.generate` until the result is closed."""
    support.require_steerable(model)
    settings = _checked(model, tokenizer, settings | {"heads": heads_for(model, heads)})
    plan = functools.partial(_plan, model, tokenizer, settings, models.chosen_layers(model, layers))
    base, undo = models.base_of(model), contextlib.ExitStack()
    with overrides.lock:
        require_unsteered(model)
        _steered.add(base)
    undo.callback(_steered.remove, base)
    generate = _steered_generate(model, plan, model.generate)
    undo.enter_context(overrides.Override(generate).on(model, "generate"))
    undo.enter_context(overrides.Override(_refuse_continuous_batching).on(model, "generate_batch"))
    undo.enter_context(base.register_forward_pre_hook(_refuse_stray_pass, with_kwargs=True))
    return undo


def require_unsteered(model: Model) -> None:
    if models.base_of(model) in _steered:
        raise RuntimeError(
            "the model is already inside a steer() block or came from steered(), and takes one set "
            "of settings; lapa2_ext.steered gives each request a model of its own"
        )


def _checked(
    model: Model, tokenizer: PreTrainedTokenizerBase | None, settings: dict[str, Any]
) -> dict[str, Any]:
    """As far as that can be done before the prompts are known."""
    Steering.for_rows(None, **settings)
    if tokenizer is not None:
        loading.require_usable(tokenizer)
    has_spans, has_prefix = (settings.get(name) is not None for name in ("spans", "prefix"))
    if has_spans and has_prefix:
        raise ValueError("pass spans or prefix, not both")
    if (has_prefix or settings.get("never")) and tokenizer is None:
        need = "finding a prefix" if has_prefix else "never="
        raise ValueError(f"{need} needs the tokenizer: steer(model, tokenizer, ...)")
    has_template = getattr(tokenizer, "chat_template", None)
    if has_spans or has_prefix or has_template or models.virtual_tokens(model):
        return settings
    if not settings.get("never"):
        raise ValueError(
            "nothing to steer: pass spans, or a tokenizer with a chat template "
            "to boost the system message"
        )
    return settings | {"spans": ()}


def _plan(
    model: Model,
    tokenizer: PreTrainedTokenizerBase | None,
    settings: dict[str, Any],
    layers: Layers,
    options: dict[str, Any],
) -> _Plan:
    """For one call of `generate()`, to whose `options` it adds the guards."""
    support.require_supported(model, options)
    (ids, real), virtual = _prompts(model, options), models.virtual_tokens(model)
    if not real.all() and real.shape[1] >= support.padded_slots(model):
        warnings.warn(
            f"padding changes the logits of {type(models.base_of(model)).__name__}, with or "
            "without steering; pass one prompt at a time, or use lapa2_ext.generate",
            stacklevel=3,
        )
    builder, requests = RequestBuilder(tokenizer, virtual), []
    for row, steering in enumerate(rows := Steering.for_rows(len(real), **settings)):
        if settings.get("prefix") is not None and steering.prefix is None:
            steering = steering.replace(spans=())
        own = ids[row][real[row, real.shape[1] - ids.shape[1] :].to(ids.device)].tolist()
        requests.append(builder.from_tokens(own, int(real[row].sum()), steering, f"row {row}"))
    echoes, banned = [x.guarded for x in requests], [x.never for x in rows]
    options |= guards.guarded(options, tokenizer, echoes, banned, ids.shape[1])
    real = torch.nn.functional.pad(real, (virtual, 0), value=True).to(model.device)
    if any(request.needs_rotations for request in requests):
        layers = layers._replace(rotations=rotations_of(model))
    table = SpanTable.of([request.spans for request in requests], real, layers)
    contents = kept_cache.Contents.of(requests, layers, real, ids)
    kept_cache.make_current(options, contents, virtual)
    return call.GenerateCall(model, table, ids.shape[1], options), contents


def _steered_generate(
    model: Model, plan: Callable[[dict[str, Any]], _Plan], stock: Callable[..., Any]
) -> Callable[..., Any]:
    """It needs nothing from the block, so a thread that outlives the block stays steered."""

    @functools.wraps(stock)
    def generate(*args: Any, **kwargs: Any) -> Any:
        positional = dict(zip(_POSITIONAL, args, strict=False))
        options = positional | kwargs
        try:
            # A call from within a call is the model drafting for itself, and gets no bias.
            own, contents = (None, None) if call.is_running(model) else plan(options)
            with call.running(model, own):
                named = {name: options[name] for name in options if name not in positional}
                out = stock(*(options[name] for name in positional), **kwargs | named)
            if contents is not None:
                kept_cache.leave_note(options, out, contents)
            return out
        except Exception:
            if (streamer := options.get("streamer")) is not None:
                streamer.end()  # or its reader in another thread would wait for ever
            raise

    return generate


def _prompts(model: Model, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """What a `generate()` call starts from: the ids of its last slots, and bool [rows, slots],
    which is False on padding. A cache or embeddings hold the other slots."""
    ids = options.get("inputs")
    ids = options.get("input_ids") if ids is None else ids
    embeds, mask = options.get("inputs_embeds"), options.get("attention_mask")
    given = ids if embeds is None else embeds
    if not isinstance(given, Tensor) or given.dim() < 2:
        raise ValueError("steering needs input_ids of shape [rows, tokens], or inputs_embeds")
    if mask is None:
        mask = torch.ones(given.shape[:2], device=given.device)
        pad, eos = (
            models.token_list(models.generation_setting(model, options, name))
            for name in ("pad_token_id", "eos_token_id")
        )
        if ids is not None and pad and pad[0] not in eos:
            mask = ids != pad[0]  # as generate() infers it
    if mask.dim() != 2:
        raise ValueError(
            f"steering needs a 2D attention_mask to count tokens, not a {mask.dim()}D one"
        )
    if len(mask) != len(given) or mask.shape[1] < given.shape[1]:
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}, "
            f"but the prompts have {list(given.shape[:2])}"
        )
    return mask[:, :0].long() if ids is None else ids, mask.bool()


def _refuse_stray_pass(module: Model, args: object, kwargs: dict[str, Any]) -> None:
    if CONTEXT not in kwargs and not call.is_running(module):
        raise RuntimeError(
            "steer() biases only the model.generate() that is looked up inside its block, and "
            "steered() only its model's, because that call tells where the prompt ends; "
            "lapa2_ext.score gives biased log-probabilities"
        )


def _refuse_continuous_batching(*args: object, **kwargs: object) -> NoReturn:
    raise ValueError("generate_batch cannot be steered: continuous batching has its own attention")
