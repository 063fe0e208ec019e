import sys

import pytest

from lapa2_ext.cli.main import main
from lapa2_ext.training import loop


@pytest.fixture
def lapa2(monkeypatch, capfd, tmp_path):
    """Runs the command in this process, and returns its exit code, output and messages."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lapa2", *arguments])
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capfd.readouterr()

    return run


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
