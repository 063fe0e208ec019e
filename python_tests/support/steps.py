"""Requests of each kind that a step of vLLM's batch can hold."""

import torch

from lapa2_ext import Constant, HeadFloor, LengthAware, RuleGain
from lapa2_ext.attention.rotation import Frequencies, Rotation
from lapa2_ext.control.heads import Heads, Role
from lapa2_ext.control.rule_gain import Gain
from lapa2_ext.control.schedules import RuleBias
from lapa2_ext.control.spans import TokenSpan

PROMPT, KEYS = 40, 96
HEADS = Heads(None, torch.randn(1, 4, 3, 66, generator=torch.Generator().manual_seed(0)) / 8)
REQUESTS = [
    [],
    [TokenSpan(range(1, 3), RuleBias(), 1.5, calibration=(HEADS, Role.RULE))],
    [
        TokenSpan(range(2, 9), Constant(2), -1),
        TokenSpan(range(20, 30), HeadFloor(0.7, prefill=True)),
    ],
    [TokenSpan(range(i, i + 9), LengthAware(0.3, prefill=i % 2 == 0)) for i in range(8)],
    [
        TokenSpan(range(1, 6), RuleGain(), gain=Gain(3, shift=20)),
        TokenSpan(range(28, 38), RuleGain(), 2, gain=Gain(2)),
    ],
]


def rotation_on(device, size=64):
    (source := torch.nn.Module()).register_buffer("inv_freq", 0.7 ** torch.arange(size / 2))
    column = torch.arange(size, device=device)
    return Rotation(
        Frequencies(source.to(device), "inv_freq"), column // 2, column ^ 1, column % 2 * 2 - 1
    )
