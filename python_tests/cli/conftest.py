import pytest

from lapa2_ext.training import loop


@pytest.fixture
def at_step_6(monkeypatch):
    def plant(event):
        batch = loop._batch

        def interrupted(examples, step, settings):
            if step == 5:
                monkeypatch.setattr(loop, "_batch", batch)
                event()
            return batch(examples, step, settings)

        monkeypatch.setattr(loop, "_batch", interrupted)

    return plant
