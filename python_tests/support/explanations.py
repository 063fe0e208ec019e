"""Explanations with chosen numbers."""

from lapa2_ext.explanation.prompt_part import ByLayer, PromptPart


def part(text, effects, role="system", shares=None):
    shares, gain = shares or [0.01] * len(effects), 1.2 if role == "system" else 1
    steering = ByLayer(0, 0, 0), ByLayer(gain, gain, gain), 0
    return PromptPart(text, role, (0, 1), shares, shares, sum(effects), effects, *steering)
