"""The formula of `RuleGain`, for transformers and for vLLM. docs/rules.md gives its reasons."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from lapa2_ext.control.heads import Role

MOST_STEERED = 256  # of a prompt's last tokens, so that a long message is read at the plain speed
MOST_BOOST = 8.0  # far beyond any use. Past it, a gain could overflow a 16-bit output

# Each gain is given by its logarithm.
_DILUTION_POWER, _MOST_DILUTION = 0.25, 16  # a rule's gain is (length / size) to this power
_OPENING_GAIN = 0.5  # more for the first token, which sets the language, the case and the persona
_DAMPING_BIAS, _DAMPING_GAIN = -0.4, -0.8  # on earlier turns, where their manner would be copied
_RECALL_BIAS, _RECALL_GAIN = 1.0, 0.2  # on earlier turns, where their facts are copied
_QUESTION_BIAS = 0.4  # so that the reply stays on the question


class Band(IntEnum):
    """Layers by their depth."""

    LOWER = 0
    MIDDLE = 1  # these choose the manner of the reply
    UPPER = 2  # these copy words

    @classmethod
    def of(cls, layer: int, layers: int) -> "Band":
        depth = (layer + 0.5) / layers
        return cls.LOWER if depth < 0.25 else cls.MIDDLE if depth < 0.65 else cls.UPPER

    @property
    def sees_from_near(self) -> bool:
        return self is not Band.UPPER


class Part(NamedTuple):
    """A span's part in the formula. Tokens are counted back from the prompt's end."""

    role: Role
    steered: int  # the prompt's last tokens whose queries are steered
    header: int  # those of them that follow the last message, and so open the reply
    distance: int = 0  # for a rule: the tokens of the earlier turns between it and the question


def biases_and_gains(
    role: Tensor,
    boost: Tensor,
    size: Tensor,
    distance: Tensor,
    length: Tensor,
    past_prompt: Tensor,
    header: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each is [bands, ...], from arguments that broadcast to [...].

    `boost` is 0 for a query or a span that this formula does not serve. `length` counts the tokens
    up to and including the query, and `past_prompt` those of them that follow the prompt.
    """
    in_reply = past_prompt > -header
    opens = in_reply & (past_prompt <= 0)  # these queries lead to the first new token
    roles = Role.RULE, Role.HISTORY, Role.QUESTION  # torch 2.11 cannot trace a loop over an enum
    rule, history, question = (boost.clamp(max=MOST_BOOST) * (role == x.value) for x in roles)

    diluted = _DILUTION_POWER * rule * (length / size).clamp(1, _MOST_DILUTION).log()
    pressed = diluted + _OPENING_GAIN * rule * (opens & (distance > 0))
    recalled = history * in_reply
    damped = recalled * (1 + opens)
    asked = _QUESTION_BIAS * question * in_reply

    biases = (
        torch.zeros_like(asked),
        asked + _DAMPING_BIAS * damped,
        asked + _RECALL_BIAS * recalled,
    )
    log_gains = pressed, pressed + _DAMPING_GAIN * damped, diluted + _RECALL_GAIN * recalled
    return torch.stack(biases), torch.stack(log_gains).exp()


def nearer_by(boost: Tensor, distance: Tensor) -> Tensor:
    """By how many positions a query is turned back, from [..., spans]. A boost below 1 goes only a
    part of the way, so that the steering fades out as the boost goes to 0."""
    return (distance * boost.clamp(0, 1)).amax(dim=-1).round()
