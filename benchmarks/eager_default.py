"""The oracle for `RuleGain`: a model's own eager attention on one row, called for one query at a
time with keys, values and a mask that are changed by hand. It shares no code with the package.

It knows no rotation. A rule's shifted keys are those that the model itself computes when the same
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
    rules: Sequence[range]  # their positions in the prompt
    shift: int = 0  # from the first word of the earlier turns to that of the question
    boost: float = 1.0
    is_passage: bool = False  # they lie in the question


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
            names = (name for name, _ in module.named_buffers(recurse=False))
            if any("inv_freq" in name or name == "embed_positions" for name in names):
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
    plain, moved = (_calls(model, prompt, x) for x in (0, round(chat.shift * min(chat.boost, 1))))
    total = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", 1)
    order = [*(layers or range(total)), *range(total, total + len(plain))]
    is_new = (one[0] is not other[0] for one, other in itertools.pairwise(plain))
    layer_of = [order[number] for number in itertools.accumulate(is_new, initial=0)]
    calls, read = itertools.cycle(range(len(plain))), [0] * len(plain)
    first_steered = max(chat.rules[-1].stop, len(prompt) - 3 * bool(chat.shift or chat.is_passage))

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
            for rule in chat.rules if position >= first_steered else ():
                inside = (rule.start <= place) & (place < rule.stop)
                gain = min((position + 1) / len(rule), 5) ** 0.25
                gain = 1.8 if chat.shift and position < len(prompt) else gain
                values[:, :, inside] *= gain**chat.boost
                if depth < 0.65:
                    keys_seen[:, :, inside] = moved[call][1][:, :, place[inside]]
            one, named = q[:, :, query, None], dict(x)
            if x.get("position_bias") is not None:
                named["position_bias"] = x["position_bias"][:, :, query, None]
            outputs.append(eager(module, one, keys_seen, values, own, *args, **named)[0])
        return torch.cat(outputs, dim=1), None

    with replacing_attention(model, attention):
        yield
