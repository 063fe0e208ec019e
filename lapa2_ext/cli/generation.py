"""The long run of `lapa2 generate`."""

import json
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from lapa2_ext.cli.long_run import LongRun
from lapa2_ext.cli.rows import Order
from lapa2_ext.control.soft import SoftPrefix
from lapa2_ext.decoding.job import Job
from lapa2_ext.decoding.processes import Team
from lapa2_ext.hf import soft
from lapa2_ext.records.results import Line, passed_values

_RECORDED_OPTIONS = ("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p")


class Generation(LongRun[Order]):
    def __init__(
        self, job: Job, orders: Callable[[], Iterator[Order]], team: Team, settings: Line
    ) -> None:
        sampling = {name: job.setting(name) for name in _RECORDED_OPTIONS}
        super().__init__(
            orders, team, settings | {"greedy": not job.setting("do_sample")} | sampling
        )
        self._job = job

    def check_with(self, model: Any, prefixes: Iterable[object], weights: Iterable[Tensor]) -> None:
        """`weights` are any others that the texts depend on."""
        trained = (prefix for prefix in prefixes if isinstance(prefix, SoftPrefix))
        weights = [*weights, *(x for own in trained for x in own.keys + own.values)]
        self.check(
            *(x.float().cpu().numpy().tobytes() for x in weights),
            json.dumps([self._job.samples, soft.origin_of(model).weights]).encode(),
        )

    def blank(self, order: Order) -> list[Line]:
        return order.lines(order.lay_out(self._job), [""] * self._job.samples, self.settings)

    def identity(self, order: Order) -> bytes:
        request, passed = order.request, passed_values(order.other_fields)
        texts = request.steering_texts()
        return json.dumps([request.prompt, texts, request.chat, request.alpha, passed]).encode()

    def settle(self, stored: Line) -> None:
        if self.settings["seed"] is None:
            seed = str(stored.get("seed"))
            self.settings["seed"] = int(seed) if seed.isdecimal() else secrets.randbits(32)

    def results(self, orders: list[Order], first: int) -> Iterator[Line]:
        rows = [order.lay_out(self._job) for order in orders]
        results = iter(self._job.run(rows, first, self.settings["seed"]))
        for order, row in zip(orders, rows, strict=True):
            texts = [next(results).text for _ in range(self._job.samples)]
            yield from order.lines(row, texts, self.settings)
