import sys

import pytest

from lapa2_ext.cli.main import main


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
