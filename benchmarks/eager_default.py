"""The oracle for `RuleGain`: a model's own eager attention on one row, called for one query at a
time with keys, values and a mask that are changed by hand. It shares no code with the package.

It knows no rotation. A rule's nearer keys are those that the model itself computes when the same
text stands at later positions.
"""

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor


class Chat(NamedTuple):
    """Positions in a prompt. The history ends with the token that closes the last reply."""

    rule: range
    history: range = range(0)
    question: range = range(0)
    boost: float = 1.0


def terms(chat: Chat, prompt: int, position: int, depth: float) -> list[tuple[range, float, float]]:
    """The formula of docs/rules.md: each span with its bias and the logarithm of its gain."""
    in_reply = bool(chat.history) and position >= chat.question.stop
    opens = in_reply and position < prompt
    dilution = 0.25 * math.log(min((position + 1) / len(chat.rule), 16))
    found = [(chat.rule, 0.0, dilution + 0.5 * (opens and depth < 0.65))]
    if in_reply and depth >= 0.65:
        found += [(chat.history, 1.0, 0.2), (chat.question, 0.4, 0.0)]
    elif in_reply and depth >= 0.25:
        bias, log_gain = (-0.8, -1.6) if opens else (-0.4, -0.8)
        found += [(chat.history, bias, log_gain), (chat.question, 0.4, 0.0)]
    return found


@contextlib.contextmanager
def replacing_attention(model: Any, replace: Callable[..., Any]) -> Iterator[None]:
    """`replace` gets the eager function, and then that function's arguments."""
    with contextlib.ExitStack() as stack:
        for source in {sys.modules[type(module).__module__] for module in model.modules()}:
            if eager := getattr(source, "eager_attention_forward", None):

                def attention(*args: Any, eager: Any = eager, **named: Any) -> Any:
                    if len(args) == 4:
                        args = (*args, named.pop("attention_mask"))
                    return replace(eager, *args, **named)

                stack.enter_context(mock.patch.object(source, "eager_attention_forward", attention))
        yield


def _calls(model: Any, prompt: Sequence[int], first: int) -> list[tuple[Tensor, Tensor]]:
    """The queries and keys of each call of the attention, with the prompt at later positions."""
    seen = []

    def keep(eager: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **x: Any) -> Any:
        seen.append((q, k))
        return eager(module, q, k, v, *args, **x)

    def later(_: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if "position_ids" in named:
            return args, named | {"position_ids": named["position_ids"] + first}
        return (args[0], args[1] + first, *args[2:]), named

    ids = torch.tensor([prompt])
    with replacing_attention(model, keep), contextlib.ExitStack() as stack:
        for module in model.modules():  # only there: a recurrent state restarts at position 0
            if any("inv_freq" in name for name, _ in module.named_buffers(recurse=False)):
                stack.enter_context(module.register_forward_pre_hook(later, with_kwargs=True))
        positions = torch.arange(len(prompt))[None]
        model(ids, attention_mask=torch.ones_like(ids), position_ids=positions, use_cache=False)
    return seen


@contextlib.contextmanager
def under_default(
    model: Any, prompt: Sequence[int], chat: Chat, layers: Sequence[int] | None = None
) -> Iterator[None]:
    """For the passes of one text, in their order. `layers` has those with attention, where some
    have none. Two calls with the same queries are in one layer, and a looped layer counts anew."""
    distance = round((chat.question.start - chat.history.start) * min(chat.boost, 1))
    plain, moved = (_calls(model, prompt, x) for x in (0, distance * bool(chat.history)))
    total = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", 1)
    order = [*(layers or range(total)), *range(total, total + len(plain))]
    is_new = (one[0] is not other[0] for one, other in itertools.pairwise(plain))
    layer_of = [order[number] for number in itertools.accumulate(is_new, initial=0)]
    calls, read = itertools.cycle(range(len(plain))), [0] * len(plain)
    first_steered = max(chat.question.start, chat.rule.stop, len(prompt) - 256)

    def attention(
        eager: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *args: Any, **x: Any
    ) -> Any:
        call, queries, keys = next(calls), q.shape[2], k.shape[2]
        read[call] += queries
        place = torch.arange(read[call] - keys, read[call])  # a sliding cache holds the last keys
        depth, outputs = (layer_of[call] + 0.5) / total, []
        for query, position in enumerate(range(read[call] - queries, read[call])):
            own = torch.zeros(keys).masked_fill(place > position, -math.inf)[None, None, None]
            own = own if mask is None else own + mask[:, :, query % mask.shape[2], None]
            keys_seen, values = k.clone(), v.clone()
            steered = terms(chat, len(prompt), position, depth) * (position >= first_steered)
            for span, bias, log_gain in steered:
                inside = (span.start <= place) & (place < span.stop)
                own = own + chat.boost * bias * inside
                values[:, :, inside] *= math.exp(chat.boost * log_gain)
                if span is chat.rule and depth < 0.65:
                    keys_seen[:, :, inside] = moved[call][1][:, :, place[inside]]
            one, named = q[:, :, query, None], dict(x)
            if x.get("position_bias") is not None:
                named["position_bias"] = x["position_bias"][:, :, query, None]
            outputs.append(eager(module, one, keys_seen, values, own, *args, **named)[0])
        return torch.cat(outputs, dim=1), None

    with replacing_attention(model, attention):
        yield
