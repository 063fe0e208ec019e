"""The formula of `RuleGain`, for transformers and for vLLM. docs/rules.md gives its reasons."""

from typing import NamedTuple

from torch import Tensor

OPENING = 3  # the prompt's last tokens, from which the model chooses how its reply begins
MOST_BOOST = 8.0  # far beyond any use. Past it, a gain could overflow a 16-bit output

# The gain grows as the span thins out. A long system message gets little, lest it be recited.
DILUTION_POWER, MOST_DILUTION = 0.25, 5
OPENING_GAIN = 1.8  # after earlier turns, which pull the first token towards their own manner
SHIFTED_DEPTH = 0.65  # the layers above it copy words, which a shift would misplace


class Turns(NamedTuple):
    """Positions in a prompt. A plain text has neither a history nor a question."""

    length: int
    history: range = range(0)
    question: range = range(0)  # the user's last message
    has_tools: bool = False


class Gain(NamedTuple):
    """What the formula needs to know of a span's place in its prompt."""

    opening: int  # the prompt's last tokens whose queries are steered
    shift: int = 0  # the tokens of the earlier turns between the span and the question


def gain_for(span: range, turns: Turns) -> Gain:
    """Two kinds of first token are left to the plain model. One decides on a tool call, where a
    rule would make the model talk instead. The other follows a rule that no turn has weakened,
    where the model would open with the rule's own words."""
    is_early = bool(turns.history) and span.stop <= turns.history.start
    is_fresh = span.stop <= turns.question.start and not turns.history
    opening = 0 if turns.has_tools or is_fresh else min(OPENING, turns.length - span.stop)
    return Gain(opening, (turns.question.start - turns.history.start) * is_early)


def gains(boost: Tensor, dilution: Tensor, shift: Tensor, in_prompt: Tensor) -> Tensor:
    """The factor on a span's values. `boost` is 0 for a query or a span that gets none, and
    `dilution` is the text's length over the span's."""
    gain = dilution.clamp(1, MOST_DILUTION) ** DILUTION_POWER
    return gain.masked_fill(in_prompt & (shift > 0), OPENING_GAIN) ** boost.clamp(max=MOST_BOOST)


def shifts(boost: Tensor, shift: Tensor) -> Tensor:
    """By how many positions a query is turned back, from [..., spans]. A boost below 1 goes only a
    part of the way, so that the steering fades out as the boost goes to 0."""
    return (shift * boost.clamp(0, 1)).amax(dim=-1).round()


def is_shifted(layer: int, layers: int) -> bool:
    return (layer + 0.5) / layers < SHIFTED_DEPTH
