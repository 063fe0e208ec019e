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
from lapa2_ext.control.schedules import Schedule
from lapa2_ext.control.spans import Spans
from lapa2_ext.control.steering import Never, Steering
from lapa2_ext.hf import call, loading, models, support
from lapa2_ext.hf.context import CONTEXT
from lapa2_ext.hf.head_files import HeadsFile, heads_for
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.view import original_of, view_of
from lapa2_ext.prompts import guards
from lapa2_ext.prompts.requests import Request, RequestBuilder

_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:]

_in_a_block: weakref.WeakSet[Model] = weakref.WeakSet()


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
    prefill: bool | None = None,
    echo_guard: bool | None = None,
    layers: Iterable[int] | None = None,
    require: None = None,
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
        prefill, echo_guard: replace these two arguments of every schedule.
        layers: the layers to bias, by number; by default, as the schedule has it.
        require: it is refused, since the stock loop cannot try again.
    """
    settings = {**locals(), "model": (model := models.without_compile(model))}
    generate = _steered_generate(**settings)
    base = models.base_of(model)
    with contextlib.ExitStack() as undo:
        with overrides.lock:
            require_unsteered(model)
            _in_a_block.add(base)
        undo.callback(_in_a_block.remove, base)
        for name, method in (("generate", generate), ("generate_batch", _refuse_generate_batch)):
            undo.enter_context(overrides.Override(method).on(model, name))
        undo.enter_context(base.register_forward_pre_hook(_check_pass, with_kwargs=True))
        yield


def steered(
    model: Model, tokenizer: PreTrainedTokenizerBase | None = None, **settings: Any
) -> Model:
    """The same model under a second name, whose `generate` has these settings of `steer` for good.

    `model` itself stays unsteered. Any number of them can generate at once, in threads or in
    pipelines.
    """
    inspect.signature(steer).bind(model, tokenizer, **settings)
    models.base_of(model)  # names the cause, if it is no model
    model = original_of(models.without_compile(model))
    return view_of(
        model,
        generate=_steered_generate(model, tokenizer, **settings),
        generate_batch=_refuse_generate_batch,
        __call__=_refuse_pass,
        __reduce_ex__=lambda _: (functools.partial(steered, **settings), (model, tokenizer)),
    )


def require_unsteered(model: Model) -> None:
    base = models.base_of(model)
    if base in _in_a_block or any(original_of(x) is not x for x in (model, base)):
        raise RuntimeError(
            "the model is already inside a steer() block or came from steered(), and takes one set "
            "of settings; lapa2_ext.steered gives each request a model of its own"
        )


def _checked(
    model: Model, tokenizer: PreTrainedTokenizerBase | None, settings: dict[str, Any]
) -> dict[str, Any]:
    """As far as that can be done before the prompts are known."""
    if settings.get("require") is not None:
        raise ValueError(
            "require needs to write a reply again, which model.generate cannot; "
            "use lapa2_ext.generate or lapa2_ext.Chat"
        )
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


def _requests(
    model: Model,
    tokenizer: PreTrainedTokenizerBase | None,
    settings: dict[str, Any],
    prompts: tuple[Tensor, Tensor],
    options: dict[str, Any],
) -> list[Request]:
    """For one call of `generate()`, to whose `options` it adds the guards."""
    (ids, attention_mask), virtual = prompts, models.virtual_tokens(model)
    if not attention_mask.all() and attention_mask.shape[1] >= support.padded_slots(model):
        warnings.warn(
            f"padding changes the logits of {type(models.base_of(model)).__name__}, with or "
            "without steering; pass one prompt at a time, or use lapa2_ext.generate",
            stacklevel=3,
        )
    builder, requests = RequestBuilder(tokenizer, virtual), []
    for row, steering in enumerate(rows := Steering.for_rows(len(attention_mask), **settings)):
        if settings.get("prefix") is not None and steering.prefix is None:
            steering = steering.replace(spans=())
        own = ids[row][
            attention_mask[row, attention_mask.shape[1] - ids.shape[1] :].to(ids.device)
        ].tolist()
        requests.append(
            builder.from_tokens(own, int(attention_mask[row].sum()), steering, f"row {row}")
        )
    branches, banned = [[x] for x in requests], [x.never for x in rows]
    options |= guards.guarded(options, tokenizer, branches, banned, ids.shape[1])
    if all(x.is_chat for x in requests):
        options |= support.with_end_of_turn(model, tokenizer, options)
    return requests


def _steered_generate(
    model: Model,
    tokenizer: PreTrainedTokenizerBase | None,
    heads: HeadsFile | None = None,
    layers: Iterable[int] | None = None,
    **settings: Any,
) -> Callable[..., Any]:
    """It needs nothing from a block, so a thread that outlives the block stays steered."""
    support.require_steerable(model)
    settings = _checked(model, tokenizer, settings | {"heads": heads_for(model, heads)})
    chosen = models.chosen_layers(model, layers)

    @functools.wraps(overrides.unpatched(model, "generate"))
    def generate(*args: Any, **kwargs: Any) -> Any:
        positional = dict(zip(_POSITIONAL, args, strict=False))
        options, stock = positional | kwargs, overrides.unpatched(model, "generate")

        def run() -> Any:
            named = {name: options[name] for name in options if name not in positional}
            return stock(*(options[name] for name in positional), **named)

        # A call from within a call is the model drafting for itself, and gets no bias.
        is_draft = call.is_running(model)
        with (
            call.ending_on_error(options.get("streamer")),
            support.taking_turns(model),
            call.running(model, None),
        ):
            if is_draft:
                return run()
            support.require_supported(model, options)
            prompts = _prompts(model, options)
            requests = _requests(model, tokenizer, settings, prompts, options)
            return call.run_stock(model, requests, chosen, prompts, options, run)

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


def _check_pass(module: Model, args: object, kwargs: dict[str, Any]) -> None:
    """A deep copy of the model has this hook too, but is in no block."""
    if module in _in_a_block and CONTEXT not in kwargs and not call.is_running(module):
        _refuse_pass()


def _refuse_pass(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        "steer() biases only the model.generate() that is looked up inside its block, and "
        "steered() only its model's, because that call tells where the prompt ends; "
        "lapa2_ext.score gives biased log-probabilities"
    )


def _refuse_generate_batch(*args: object, **kwargs: object) -> NoReturn:
    raise ValueError("generate_batch cannot be steered: continuous batching has its own attention")
