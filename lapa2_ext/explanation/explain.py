"""`explain`: from a prompt and its settings to an `Explanation`."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from lapa2_ext.checks.check import Check, GivenCheck, checks_from
from lapa2_ext.control.messages import Messages, checked_messages, text_of
from lapa2_ext.control.schedules import LengthAware
from lapa2_ext.control.steering import Steering
from lapa2_ext.engine.engine import Engine
from lapa2_ext.engine.generate import listed_prompts
from lapa2_ext.engine.result import Result
from lapa2_ext.engine.sampling import random_seed
from lapa2_ext.engine.sequence import RequestGroup
from lapa2_ext.evaluation.shares import predicted_share
from lapa2_ext.explanation.explanation import Decay, Explanation
from lapa2_ext.explanation.parts import Place, places_in
from lapa2_ext.explanation.passes import Measured, Passes
from lapa2_ext.explanation.prompt_part import ByLayer, PromptPart
from lapa2_ext.explanation.verdicts import Replies, fault_of, verdicts_on
from lapa2_ext.hf import models, support
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.tables import rotations_of
from lapa2_ext.prompts.replies import answer_opening
from lapa2_ext.prompts.requests import Request
from lapa2_ext.prompts.tokens import encode, token_texts

_SAMPLING = {"temperature", "top_k", "top_p", "min_p"}


def explain(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    messages: str | Messages,
    *,
    reply: str | None = None,
    checks: "GivenCheck | Iterable[GivenCheck] | None" = None,
    progress: bool = True,
    seed: int | None = None,
    **options: Any,
) -> Explanation:
    """Say which rules a reply keeps, whether the model used them, and what to try.

    Args:
        messages: one chat, or one text.
        reply: the reply to explain. By default it is the chat's last message, if that is the
            assistant's. Else the model replies, without the steering and with it.
        checks: they tell whether a rule is kept, and leave the reply alone. Those of `require`
            and the texts of `never` get a verdict too.
        progress: show a progress bar on standard error.
        options: those of `generate`. The replies are greedy, unless you give an option of
            sampling or a seed.
    """
    if len(prompts := listed_prompts(messages)) != 1:
        raise ValueError(f"explain takes one chat or text, not {len(prompts)}")
    if "generation_config" not in options:
        options.setdefault("do_sample", seed is not None or bool(_SAMPLING & options.keys()))
    engine, (steering,) = Engine.for_call(model, tokenizer, 1, options)
    return explain_prompt(engine, prompts[0], steering, reply, seed, progress, checks_from(checks))


def explain_prompt(
    engine: Engine,
    prompt: str | Messages,
    steering: Steering,
    reply: str | None = None,
    seed: int | None = None,
    progress: bool = True,
    checks: Sequence[Check] = (),
) -> Explanation:
    if engine.samples != 1:
        raise ValueError("explain takes one reply, so num_return_sequences must be 1")
    if reply is None and not isinstance(prompt, str) and not engine.continues_message:
        *earlier, last = checked_messages(prompt)
        if earlier and last["role"] == "assistant":
            prompt, reply = earlier, text_of(last)
    if reply is not None:
        if not isinstance(reply, str):
            raise ValueError(f"reply must be a text, not {type(reply).__name__}")
        group, ids = engine.prepare_forced(prompt, steering, reply)
        if ids and group.is_chat and not engine.continues_message:
            opening = answer_opening(engine.tokenizer, group.requests[0].ids, reply)
            ids = encode(engine.tokenizer, opening) + ids
        given = dataclasses.replace(engine.result(group, ids, "stop"), token_ids=ids)
        found = explain_reply(engine, group, given, None, progress, checks)
        return dataclasses.replace(found, finish_reason=None)

    groups = [engine.prepare(prompt, x) for x in (steering, steering.unsteered())]
    _places_of(engine, groups[0])  # too many are refused before the model writes
    with tqdm(desc="replying", total=2, unit="reply", leave=False, disable=not progress) as bar:
        is_greedy, results, seed = (
            not engine.setting("do_sample"),
            list[Result](),
            random_seed(seed),
        )
        # A row's random numbers depend on its place in the batch, and these must be equal.
        for batch in [groups] if is_greedy else [[group] for group in groups]:
            results += engine.run(batch, 0, seed)
            bar.update(len(batch))
    found = explain_reply(engine, groups[0], results[0], results[1], progress, checks)
    return dataclasses.replace(found, reply=results[0].text)


def explain_reply(
    engine: Engine,
    group: RequestGroup,
    result: Result,
    unsteered: Result | None = None,
    progress: bool = True,
    checks: Sequence[Check] = (),
) -> Explanation:
    if not (reply := result.token_ids):
        raise ValueError("the reply is empty, so there is nothing to explain")
    support.require_steerable(engine.model)
    request, places = _places_of(engine, group)
    passes, parts = Passes(engine, request, reply), [x.positions for x in places]
    with tqdm(desc="explaining", total=2 + len(parts), unit="pass", disable=not progress) as bar:
        steered = passes.steered(parts)
        plain, effects = passes.unsteered(parts) if request.spans else steered, []
        bar.update(2)
        for part in parts:
            effects.append(steered.logprobs - passes.logprobs_without(part))
            bar.update()

    found = [
        PromptPart(
            text=place.text,
            role=place.role,
            positions=(place.positions.start, place.positions.stop),
            shares=steered.shares[i].tolist(),
            plain_shares=plain.shares[i].tolist(),
            effect=float(effects[i].sum()),
            effects=effects[i].tolist(),
            bias=_by_layer(steered.bias[:, i]),
            gain=ByLayer(*torch.tensor(_by_layer(steered.log_gain[:, i])).exp().tolist()),
            nearer=_position_shift(engine, request, place.positions),
        )
        for i, place in enumerate(places)
    ]
    tokens = token_texts(engine.tokenizer, reply, engine.joins(group))
    replies = Replies(result, unsteered if request.spans else None, tokens)
    base = models.base_of(engine.model)
    is_by_rule = group.is_chat and all(x.gain for x in request.spans)
    return Explanation(
        parts=found,
        tokens=tokens,
        reply="".join(tokens),
        plain_reply=unsteered.text if unsteered else None,
        logprob=float(steered.logprobs.sum()),
        plain_logprob=float(plain.logprobs.sum()),
        steering=_described(request, group.steering),
        decay=None if is_by_rule else _decay(request, places, steered, plain),
        model=base.name_or_path or type(base).__name__,
        finish_reason=result.finish_reason,
        plain_finish_reason=unsteered.finish_reason if unsteered else None,
        tries=result.tries,
        verdicts=verdicts_on(group.prompt, group.steering, checks, found, replies),
        fault=fault_of(group.prompt, group.steering, checks, replies),
    )


def _places_of(engine: Engine, group: RequestGroup) -> tuple[Request, list[Place]]:
    """Of the first branch that has a prefix."""
    steering = group.steering
    branch = next((i for i, x in enumerate(steering.prefixes) if x is not None), 0)
    layout = engine.builder.lay_out(group.prompt, steering.prefixes[branch], steering, "the prompt")
    return group.requests[branch], places_in(layout, steering.spans, group.requests[branch])


def _by_layer(values: Tensor) -> ByLayer:
    return ByLayer(float(values.mean()), float(values.min()), float(values.max()))


def _position_shift(engine: Engine, request: Request, part: range) -> int:
    own = [x for x in request.spans if part.start in x.positions and x.schedule.prefill]
    shift = round(max((x.gain.shift * min(x.boost, 1) for x in own if x.gain), default=0))
    layers = engine.layers._replace(rotations=rotations_of(engine.model) if shift else {})
    return shift * any(layers.steering_of(layer).rotation for layer in range(layers.total))


def _described(request: Request, steering: Steering) -> str:
    schedules = (x.schedule for x in request.spans)
    names = [*dict.fromkeys(type(schedule).__name__ for schedule in schedules)]
    if not names:
        return "none"
    words = [f"{' and '.join(names)} at boost {steering.boost:g}"]
    words += ["calibrated heads"] * (steering.heads is not None)
    return ", ".join(words + [f"guidance {steering.guidance:g}"] * bool(steering.guidance))


def _decay(
    request: Request, places: Sequence[Place], steered: Measured, plain: Measured
) -> Decay | None:
    """Of the boostable parts together. A part that overlaps an earlier one is left out."""
    chosen, taken = [], 0
    for number, place in enumerate(places):
        if place.is_boostable and place.positions.start >= taken:
            chosen.append(number)
            taken = place.positions.stop
    if not chosen:
        return None
    size = sum(len(places[i].positions) for i in chosen)
    lengths = [*range(request.length, request.length + steered.shares.shape[1])]
    alphas = {"predicted without steering": 0.0}
    if len(request.spans) == 1 and type(schedule := request.spans[0].schedule) is LengthAware:
        alphas["predicted with steering"] = schedule.alpha * request.spans[0].boost
    shares = {
        "without steering": plain.shares[chosen].sum(dim=0).tolist(),
        "with steering": steered.shares[chosen].sum(dim=0).tolist(),
    }
    shares |= {name: [predicted_share(x, size, y) for x in lengths] for name, y in alphas.items()}
    return Decay(lengths, shares)
