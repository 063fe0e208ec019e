"""`generate`: from prompts to steered texts."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from lapa2_ext.control import schedules, values
from lapa2_ext.control.methods import Method, Prompt, checked_branches
from lapa2_ext.control.schedules import Schedule
from lapa2_ext.decoding.job import Job, Result
from lapa2_ext.decoding.layout import Request


def generate(
    model: Any,
    tokenizer: Any,
    prompts: str | Iterable[str],
    *,
    prefix: str | Sequence[str | None] | None = None,
    system: str | Sequence[str | None] | None = None,
    method: Method | None = None,
    alpha: float | Sequence[float | None] | None = None,
    schedule: Schedule | None = None,
    anchor: bool | Sequence[bool] = False,
    anchor_alpha: float | None = None,
    chat: bool = False,
    reference_layout: bool = False,
    layers: Iterable[int] | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    **generation_options: Any,
) -> list[Result]:
    """Continue each prompt, with the attention kept on a prefix or a system message.

    `prefix`, `system`, `alpha` and `anchor` also take one value for each prompt.

    Args:
        prefix: a text to put before the prompt.
        system: a system message. The prompt is then the user's turn of a chat.
        method: a prefix method such as `Air(...)`, in the place of `prefix` or `system`.
        alpha: use the paper's rule at this strength. 0 is off.
        schedule: the rule for the bias if there is no alpha; by default `HeadFloor()`.
        anchor: boost the prompt as well.
        anchor_alpha: the anchor's strength, which turns it on; by default `alpha`, or else 0.5.
        chat: make the prompt the user's turn, and each text prefix a system message.
        reference_layout: use the tokens and spans of the LaPA² authors' code.
        layers: the layers to bias, by number; by default, as the schedule has it.
        batch_size: prompts in one batch; by default, as many as make 16 rows.
        seed: makes sampling repeatable at any batch size. By default torch's generator gives one.
        generation_options: those of transformers' `generate()`, such as `num_return_sequences`.
            The defaults are 256 new tokens, and top-k 200 sampling unless the model's own
            settings sample.

    Returns:
        One result for each sample, in the order of the prompts.
    """
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    settings = (
        values.texts("prefix", prefix),
        values.texts("system", system),
        values.alphas(alpha),
        values.flags("anchor", anchor),
    )
    plain = Prompt()
    branches = checked_branches(plain if method is None else method)
    if method is not None and (prefix is not None or system is not None):
        raise ValueError(
            "a method holds its own prefixes, so give no prefix or system beside it; "
            "chat=True makes them system messages"
        )

    def request(
        prompt: str, prefix: str | None, system: str | None, alpha: float | None, anchor: bool
    ) -> Request:
        if prefix and system:
            raise ValueError("give a prefix or a system message, not both")
        own = prefix or system
        prefixes, own_alpha = (
            (own,) if own else branches,
            values.anchor_alpha(anchor, anchor_alpha, alpha),
        )
        return Request(prompt, prefixes, chat or bool(system), alpha, own_alpha)

    requests = list(
        map(request, prompts, *(setting.for_rows(len(prompts)) for setting in settings))
    )
    schedule = schedules.chosen(schedule, alpha)
    job = Job(
        model, tokenizer, generation_options, method or plain, schedule, layers, reference_layout
    )
    rows = [job.lay_out(request) for request in requests]
    size = job.batch_rows(batch_size)
    seed = int(torch.randint(2**63 - 1, (), device="cpu")) if seed is None else seed
    batches = (job.run(rows[i : i + size], i, seed) for i in range(0, len(rows), size))
    return [result for batch in batches for result in batch]
