"""What the server refuses, as far as that needs no vLLM."""

from importlib import metadata
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lapa2_ext import Constant, HeadFloor, RuleGain, Schedule, ShareFloor, Span
from lapa2_ext.control.schedules import RuleBias
from lapa2_ext.control.spans import TokenSpan
from lapa2_ext.serving import biases, payload
from lapa2_ext.serving.settings import parse

WORDS = "never spans boost alpha schedule prefill text message positions"
WORDS += " name floor value Constant HeadFloor"
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from([*WORDS.split(), 10**400]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(WORDS.split()), inner, max_size=3)
    ),
)


def test_the_default_is_the_gain_unless_the_server_has_heads():
    assert parse({}).targets().system.schedule == RuleGain()
    assert parse({}, heads=object()).targets().system.schedule == RuleBias()


def test_json_and_python_mean_the_same():
    span = {"text": "a", "boost": 2, "schedule": {"name": "Constant", "value": 3, "prefill": True}}
    in_python = {"spans": [Span("a", Constant(3, prefill=True), boost=2)], "schedule": HeadFloor()}
    assert parse({"spans": [span], "schedule": "HeadFloor"}) == parse(in_python)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (True, "lapa2 must be an object"),
        ({"boost": [1, 2]}, "boost must be a finite number"),
        ({"boost": 10**400}, "boost must be a finite number"),
        ({"spans": [["a"]]}, "a span must be a text"),
        ({"spans": [{"txt": "a"}]}, "a span has no setting 'txt'"),
        ({"schedule": "Sharp"}, "must be one of LengthAware, Constant, HeadFloor"),
        ({"schedule": ShareFloor()}, "ShareFloor cannot run in vLLM"),
        ({"schedule": Schedule()}, "Schedule cannot run in vLLM"),
        ({"schedule": "Constant"}, "Constant needs a value"),
        ({"schedule": {"name": "HeadFloor", "echo_guard": 3}}, "echo_guard must be True or False"),
        ({"never": [["a"]]}, "never must hold texts"),
        ({"alpha": 1, "schedule": "HeadFloor"}, "not both"),
        ({"prefill": "yes"}, "prefill must be True or False"),
        ({"heads": "/etc/passwd"}, "heads are the server's"),
    ],
)
def test_bad_settings_name_their_cause(settings, message):
    with pytest.raises(ValueError, match=message):
        parse(settings)


@given(JSON)
def test_no_json_gives_another_error(anything):
    try:
        parse(anything)
    except ValueError as error:
        assert str(error)


@given(JSON)
def test_no_json_passes_for_the_front_ends_spans(anything):
    with pytest.raises(ValueError, match="is internal"):
        payload.refuse_forged({payload.KEY: anything})
    assert not payload.decode({payload.KEY: anything})


@pytest.mark.parametrize(("starts", "message"), [([0, 5], "overlap"), ([0, 9, 18], "limit is 2")])
def test_floors_beyond_the_kernel(starts, message):
    with pytest.raises(ValueError, match=message):
        biases.rows_of([TokenSpan(range(i, i + 9), HeadFloor()) for i in starts], 40)


def test_another_version_of_vllm_is_refused(lapa2, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "0.350.1")
    code, _, messages = lapa2("serve", "some/model", "--engine", "vllm")
    assert (code, messages) == (1, "error: serving needs vLLM 0.35, but 0.350.1 is installed\n")


def test_a_missing_vllm_names_the_extra(lapa2, monkeypatch):
    monkeypatch.setattr(metadata, "version", mock.Mock(side_effect=metadata.PackageNotFoundError))
    assert 'pip install ".[vllm]"' in lapa2("serve", "some/model", "--engine", "vllm")[2]
