"""A request's settings as a `Steering`, less what cannot run in vLLM."""

from collections.abc import Mapping
from typing import Any

from lapa2_ext.control.heads import Heads
from lapa2_ext.control.schedules import is_built_in
from lapa2_ext.control.steering import Steering
from lapa2_ext.serving.biases import MAX_SPANS

STEERING_KEYS = ("spans", "boost", "alpha", "schedule", "prefill", "never", "examples")
_KEYS = (*STEERING_KEYS, "require", "tries", "fallback")
_NOT_HERE = {
    "guidance": "guidance cannot run in vLLM, since it needs a span-masked query for each token",
    "heads": "heads are the server's: start it with --heads",
}


def parse(given: Any, server_boost: float | None = None, heads: Heads | None = None) -> Steering:
    """Raises ValueError with the cause. A request's own boost replaces the server's."""
    for key in _NOT_HERE.keys() & given.keys() if isinstance(given, Mapping) else ():
        raise ValueError(_NOT_HERE[key])
    steering = Steering.from_json(given, _KEYS)
    if len(spans := steering.spans or ()) > MAX_SPANS:
        raise ValueError(f"a request has {len(spans)} spans; in vLLM the limit is {MAX_SPANS}")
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
