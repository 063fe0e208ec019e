"""The decode loop. All branches run as one batch, and each is fed the one token that is chosen."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lapa2_ext.control.methods import Method
from lapa2_ext.engine import kv_cache
from lapa2_ext.engine.batch import Batch
from lapa2_ext.engine.combining import Combiner
from lapa2_ext.engine.generation_config import ResolvedConfig
from lapa2_ext.engine.replay import Replayed
from lapa2_ext.engine.runner import ModelRunner
from lapa2_ext.engine.sampling import Sampler
from lapa2_ext.hf import models, patches
from lapa2_ext.hf.models import Model
from lapa2_ext.hf.windows import Fading, layer_windows
from lapa2_ext.tuning.products import tuned_products

_STEPS_BETWEEN_WAITS = 8  # how far the host runs ahead of an accelerator


@torch.no_grad()
def decode(
    model: Model,
    batch: Batch,
    method: Method,
    config: ResolvedConfig,
    sampler: Sampler,
    options: dict[str, Any],
) -> list[list[int]]:
    """The new tokens of each sample, up to and including the one that stopped it.

    `batch` holds every prompt's first branch, then every prompt's second, and so on.
    """
    (rows, width), branches = config.prompts.shape, len(method.branches())
    samples, streamer = rows * branches // len(batch.ids), options.get("streamer")
    combiner = Combiner(method, rows, config.new_tokens)
    lengths = config.prompts.new_zeros(rows)
    live, sound = (lengths.new_ones(rows, dtype=torch.bool) for _ in range(2))
    wait_every = 1 if lengths.is_cpu or streamer is not None else _STEPS_BETWEEN_WAITS

    fading = Fading(model, batch.table)
    if streamer is not None:
        streamer.put(config.prompts.cpu())
    with patches.our_attention(model), tuned_products(model), contextlib.ExitStack() as stack:
        runner, logits = _prefilled(model, batch, samples, config.new_tokens)
        ids = torch.nn.functional.pad(config.prompts, (0, config.new_tokens))
        stack.enter_context(patches.tuned_for_decoding(model))
        step = _fastest_step(model, runner, options)
        for count in range(1, config.new_tokens + 1):
            so_far = ids[:, : width + count - 1]
            scores = config.logits_processor(so_far, combiner.scores(logits, so_far[:, -1]))
            tokens, valid = sampler.draw(scores) if config.do_sample else _likeliest(scores)
            sound &= valid | ~live
            ids[:, width + count - 1] = (
                tokens if config.pad is None else tokens.where(live, config.pad)
            )
            lengths += live
            live &= ~config.stopping_criteria(ids[:, : width + count], None)
            if streamer is not None:
                streamer.put(ids[:, width + count - 1].cpu())
            if count == config.new_tokens:
                break
            if count % wait_every == 0 and not (live.any() & sound.all()):
                break
            runner.tokens.view(branches, rows).copy_(tokens)
            runner.live.view(branches, rows).copy_(live)
            fading.warn_once(batch.ids.shape[1] + count)
            logits = step()

    if not sound.all():
        raise RuntimeError(
            "the next token's scores are NaN or all -inf: the model overflowed (try float32), "
            "or the options ban every token"
        )
    return [row[:n] for row, n in zip(ids[:, width:].tolist(), lengths.tolist(), strict=True)]


def _prefilled(
    model: Model, batch: Batch, samples: int, new_tokens: int
) -> tuple[ModelRunner, Tensor]:
    """The runner, and the first logits. A prefix that all rows have is read and stored once."""
    length = kv_cache.worth_sharing(batch.common_prefix())
    # Sharing moves the padding behind the prefix, where a sliding window would count it.
    slides = any(x and x < batch.ids.shape[1] + new_tokens for x in layer_windows(model).values())
    if length and (not slides or batch.real.all()):
        moved = batch.padded_after(length)
        runner = ModelRunner(model, moved.real, moved.table, samples, new_tokens)
        if runner.read_prefix(moved.ids[:1, :length]):
            return runner, runner.prefill(moved.ids, moved.soft)
    runner = ModelRunner(model, batch.real, batch.table, samples, new_tokens)
    return runner, runner.prefill(batch.ids, batch.soft)


def _likeliest(scores: Tensor) -> tuple[Tensor, Tensor]:
    best, tokens = scores.max(dim=1)
    return tokens, best > -torch.inf


def _fastest_step(
    model: Model, runner: ModelRunner, options: dict[str, Any]
) -> Callable[[], Tensor]:
    device, weights = runner.tokens.device, list(model.parameters())
    if models.generation_setting(model, options, "disable_compile"):
        return runner.step
    step: Callable[[], Tensor] = runner.step
    if (compiling := options.get("compile_config")) is not None:
        # Not its `mode`, whose default would capture graphs of its own.
        chosen = {name: getattr(compiling, name) for name in ("fullgraph", "dynamic", "backend")}
        step = torch.compile(runner.step, options=compiling.options, **chosen)
    if device.type == "cuda" and all(weight.device == device for weight in weights):
        return Replayed(step, runner.step, device)
    return step
