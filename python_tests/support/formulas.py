"""The methods as their papers write them, on probabilities in float64.

Each takes logits [branches, steps, vocabulary] and the tokens chosen, and gives each step's scores.
"""

import math

import torch


def single(z, tokens):
    return z[0]


def preadd(z, tokens, strength):
    return (1 - strength) * z[0] + strength * z[1]


def air(z, tokens, strength):
    p = z.softmax(-1)
    q, scores = -1 / p[1:].log(), []
    products = torch.ones(len(q), 1, dtype=z.dtype)
    for step, token in enumerate(tokens):
        totals = q[:, step] * products
        scores.append((p[0, step] * (totals[0] / totals.sum(0)) ** strength).log())
        products = totals[:, token, None]
    return torch.stack(scores)


def palette(z, tokens, signs, weights):
    base, *others = z.softmax(-1).clamp(1e-10, 1 - 1e-10)
    k, first, second = 2 + math.exp(-1), base.log(), 0
    for p, sign, weight in zip(others, signs, weights, strict=True):
        first = first + sign * weight * (2 + (-p).exp()) * p.log()
        second = second + sign * 0.1 * (2 + (p - 1).exp()) * (1 - p).log()
    return first / (1 + k * sum(weights)) + 0.05 * second / (k * 0.1 * len(others))
