"""The door: what a `Steering` takes, and which schedule it gives each span."""

import json

import pytest

from lapa2_ext import Constant, HeadFloor, LengthAware, PreAdd, RuleBias, RuleGain, Span
from lapa2_ext.control.steering import Steering, Target


def test_json_gives_back_the_same_settings():
    spans = ["a", Span("b", Constant(2, prefill=True), boost=-1), Span(positions=(1, 3))]
    steering = Steering(spans=spans, schedule=HeadFloor(0.4), boost=2, never=["x"], anchor=True)
    assert Steering.from_json(json.loads(json.dumps(steering.to_json()))) == steering
    assert Steering().to_json() == {}


@pytest.mark.parametrize(
    ("settings", "for_prefix", "for_system"),
    [
        ({}, HeadFloor(), RuleGain()),
        ({"alpha": 2}, LengthAware(2), LengthAware(2)),
        ({"schedule": "HeadFloor", "prefill": True}, *[HeadFloor(prefill=True)] * 2),
        ({"heads": object()}, RuleBias(), RuleBias()),
        ({"boost": -1}, HeadFloor(), RuleBias()),
        ({"method": PreAdd("Glad:")}, *[LengthAware(0.25, echo_guard=None)] * 2),
    ],
)
def test_the_default_follows_from_the_role(settings, for_prefix, for_system):
    targets = Steering(**settings).targets()
    assert (targets.prefix.schedule, targets.system.schedule) == (for_prefix, for_system)


def test_named_spans_take_the_place_of_all_but_a_soft_prefix():
    spans = ["a", {"text": "b", "boost": 3, "schedule": {"name": "Constant", "value": 1}}]
    soft, prefix, system, _, named, anchor = Steering(spans=spans, boost=2, anchor=True).targets()
    assert (soft.is_on, prefix.is_on, system.is_on) == (True, False, False)
    assert named == (Target(RuleGain(), 2), Target(Constant(1), 6))
    assert anchor == Target(LengthAware(0.5), 2)


def test_a_list_of_lists_has_one_for_each_row():
    rows = Steering.for_rows(2, spans=[["a"], None], never=["x", "y"], boost=[1, 2])
    assert [(x.spans, x.never, x.boost) for x in rows] == [
        ((Span("a"),), ("x", "y"), 1),
        (None, ("x", "y"), 2),
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"boost": 1e300},
        {"alpha": -1e300},
        {"boost": 1e20, "alpha": 1e20},
        {"guidance": 1e39},
        {"boost": 1e20, "spans": [{"text": "a", "boost": 1e20}]},
        {"schedule": {"name": "Constant", "value": 1e39}},
    ],
    ids=str,
)
def test_a_bias_that_float32_cannot_hold_is_refused(settings):
    with pytest.raises(ValueError, match="must lie within"):
        Steering.from_json(settings)
