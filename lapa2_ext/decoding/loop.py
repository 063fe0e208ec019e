"""The decode loop. All branches run as one batch, and each is fed the one token that is chosen."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lapa2_ext.control.methods import Method
from lapa2_ext.decoding.combining import Combiner
from lapa2_ext.decoding.layout import Batch
from lapa2_ext.decoding.replay import Replayed
from lapa2_ext.decoding.sampling import Sampler
from lapa2_ext.hf import models, patches
from lapa2_ext.hf.decoder import Decoder
from lapa2_ext.hf.fading import Fading
from lapa2_ext.hf.rules import Rules
from lapa2_ext.ops.products import thin_products

_STEPS_BETWEEN_WAITS = 8  # how far the host runs ahead of an accelerator


@torch.no_grad()
def decode(
    model: Any,
    batch: Batch,
    method: Method,
    layers: tuple[int, ...] | None,
    rules: Rules,
    sampler: Sampler,
    options: dict[str, Any],
) -> list[list[int]]:
    """The new tokens of each sample, up to and including the one that stopped it.

    `batch` holds every prompt's first branch, then every prompt's second, and so on.
    """
    (rows, width), branches = rules.prompts.shape, len(method.branches())
    samples, streamer = rows * branches // len(batch.ids), options.get("streamer")
    combiner = Combiner(method, rows, rules.new_tokens)
    ids = torch.nn.functional.pad(rules.prompts, (0, rules.new_tokens))
    lengths = ids.new_zeros(rows)
    live, sound = (ids.new_ones(rows, dtype=torch.bool) for _ in range(2))
    wait_every = 1 if ids.is_cpu or streamer is not None else _STEPS_BETWEEN_WAITS

    decoder = Decoder(model, batch.real, batch.boosts, layers, samples, rules.new_tokens)
    step, fading = _fastest_step(model, decoder, options), Fading(model, batch.boosts, layers)
    if streamer is not None:
        streamer.put(rules.prompts.cpu())
    with patches.our_attention(model):
        logits = decoder.prefill(batch.ids, batch.soft)
        for count in range(1, rules.new_tokens + 1):
            so_far = ids[:, : width + count - 1]
            scores = rules.process(so_far, combiner.scores(logits, so_far[:, -1]))
            tokens, valid = sampler.draw(scores) if rules.samples else _likeliest(scores)
            sound &= valid | ~live
            ids[:, width + count - 1] = (
                tokens if rules.pad is None else tokens.where(live, rules.pad)
            )
            lengths += live
            live &= ~rules.stops(ids[:, : width + count], None)
            if streamer is not None:
                streamer.put(ids[:, width + count - 1].cpu())
            if count == rules.new_tokens:
                break
            if count % wait_every == 0 and not (live.any() & sound.all()):
                break
            decoder.tokens.view(branches, rows).copy_(tokens)
            decoder.live.view(branches, rows).copy_(live)
            fading.warn_once(batch.ids.shape[1] + count)
            logits = step()

    if not sound.all():
        raise RuntimeError(
            "the next token's scores are NaN or all -inf: the model overflowed (try float32), "
            "or the options ban every token"
        )
    return [row[:n] for row, n in zip(ids[:, width:].tolist(), lengths.tolist(), strict=True)]


def _likeliest(scores: Tensor) -> tuple[Tensor, Tensor]:
    best, tokens = scores.max(dim=1)
    return tokens, best > -torch.inf


def _fastest_step(model: Any, decoder: Decoder, options: dict[str, Any]) -> Callable[[], Tensor]:
    device, weights = decoder.tokens.device, list(model.parameters())

    def eager() -> Tensor:
        with thin_products(len(decoder.tokens), like=weights[0]):
            return decoder.step()

    if models.generation_setting(model, options, "disable_compile"):
        return eager
    step: Callable[[], Tensor] = eager
    if (config := options.get("compile_config")) is not None:
        # Not its `mode`, whose default would capture graphs of its own.
        chosen = {name: getattr(config, name) for name in ("fullgraph", "dynamic", "backend")}
        step = torch.compile(decoder.step, options=config.options, **chosen)
    if device.type == "cuda" and all(weight.device == device for weight in weights):
        return Replayed(step, eager, device)
    return step
