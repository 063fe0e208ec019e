import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when transformers imports that

from transformers import AutoModelForCausalLM, AutoTokenizer

from lapa2_ext.cli.main import main
from lapa2_ext.ops import kernels

pytest.register_assert_rewrite("support.requests")

ROOT = Path(__file__).parent.parent
collect_ignore = [] if find_spec("vllm") else ["serving/live"]  # `make test-vllm` runs these


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share their fixtures, and all that use the emulator share its build."""
    for item in items:
        group = "emulator" if item.path.parent.name == "ops" else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        if reason := kernels.device_obstacle(torch.device("cuda", 0)):
            pytest.skip(reason)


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
def no_shortcuts(monkeypatch):
    """Each layer of each step goes through the op's front door, where a test can watch it."""
    monkeypatch.setattr("lapa2_ext.ops.attention.is_watched", lambda _: True)
    monkeypatch.setattr("lapa2_ext.engine.tape.MOST_ROWS", 0)


def pretrained(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(name, padding_side="left")


@pytest.fixture(scope="session")
def distilgpt2():
    return pretrained("distilbert/distilgpt2")


@pytest.fixture(scope="session")
def gpt2():
    return pretrained("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm():
    return pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def emulated_op():
    """The CUDA kernel's own source and binding, compiled for the CPU emulator."""
    build = ROOT / "build" / f"emulated-torch-{torch.__version__}"
    options = ["-DLAPA2_EXTENSION=ON", "-DLAPA2_CUDA=OFF", f"-DPython_EXECUTABLE={sys.executable}"]
    subprocess.run(["cmake", "--fresh", "-S", ROOT, "-B", build, *options], check=True)
    subprocess.run(["cmake", "--build", build, "--target", "emulated_op", "-j", "2"], check=True)
    torch.ops.load_library(build / "csrc" / "tests" / "libemulated_op.so")
    return torch.ops.lapa2_emulated.attend.default


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    from support.stand_ins import write_files, write_models

    folder = tmp_path_factory.mktemp("stand_ins")
    write_models(folder)
    write_files(folder)
    return folder
