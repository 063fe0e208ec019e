"""The one parser of a request's `lapa2` key."""

from collections.abc import Mapping
from typing import Any

from lapa2_ext.control.heads import Heads
from lapa2_ext.control.schedules import is_built_in
from lapa2_ext.control.steering import Steering
from lapa2_ext.ops.inputs import KERNEL_SPANS

STEERING_KEYS = ("spans", "boost", "alpha", "schedule", "prefill", "never", "examples")
VLLM_KEYS = (*STEERING_KEYS, "require", "tries", "fallback")
MOST_TRIES, MOST_CHECKS, LONGEST_CHECK = 8, 16, 1000  # of a client


def of_client(given: Any) -> Steering:
    """Raises ValueError with the cause."""
    if isinstance(given, Mapping) and "heads" in given:
        raise ValueError("heads are the server's: start it with --heads")
    checks = given.get("require") if isinstance(given, Mapping) else None
    checks = checks if isinstance(checks, list) else [checks]
    if len(checks) > MOST_CHECKS or any(len(str(check)) > LONGEST_CHECK for check in checks):
        raise ValueError(f"require takes up to {MOST_CHECKS} checks of {LONGEST_CHECK} characters")
    if (steering := Steering.from_json(given, (*VLLM_KEYS, "guidance"))).tries > MOST_TRIES:
        raise ValueError(f"a request may have up to {MOST_TRIES} tries, not {steering.tries}")
    return steering


def parse(given: Any, server_boost: float | None = None, heads: Heads | None = None) -> Steering:
    """For vLLM, which cannot run all of them. A request's own boost replaces the server's."""
    if isinstance(given, Mapping) and given.keys() & {"guidance", "heads"}:
        of_client(given)
        raise ValueError(
            "guidance cannot run in vLLM, since it needs a span-masked query for each token"
        )
    steering = Steering.from_json(given, VLLM_KEYS)
    if len(spans := steering.spans or ()) > KERNEL_SPANS:
        raise ValueError(f"a request has {len(spans)} spans; in vLLM the limit is {KERNEL_SPANS}")
    for schedule in filter(None, [steering.schedule, *(span.schedule for span in spans)]):
        terms, _, feedback = schedule.lowered()
        if not is_built_in(schedule) or (feedback and not terms.floor):
            raise ValueError(
                f"{type(schedule).__name__} cannot run in vLLM, whose steps have one formula for "
                "all requests; use HeadFloor, LengthAware or Constant"
            )
    if given.get("boost") is None and server_boost is not None:
        steering = steering.replace(boost=server_boost)
    return steering if steering.names_schedule else steering.replace(heads=heads)
