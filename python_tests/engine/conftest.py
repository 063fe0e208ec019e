import pytest

from lapa2_ext.engine.runner import ModelRunner


@pytest.fixture
def steps(monkeypatch):
    """One entry for each time that Python runs the step."""
    runs, step = [], ModelRunner.step
    monkeypatch.setattr(ModelRunner, "step", lambda *x: runs.append(1) or step(*x))
    return runs
