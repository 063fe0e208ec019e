"""What nvcc made of the kernels, read from the installed extension. It needs no GPU."""

import os
import re
import subprocess
from importlib import metadata

import pytest

from lapa2_ext.ops import kernels

BUILD = kernels.extension().cuda
pytestmark = pytest.mark.skipif(BUILD is None, reason="built without nvcc")
TARGETS = re.findall(r"sm_\d+", BUILD or "")


def tool(name):
    return next(
        file.locate() for file in metadata.files(f"nvidia-cuda-{name}") if file.name == name
    )


def functions(target, option):
    """cuobjdump's text on each kernel, by its name."""
    path = os.pathsep.join([str(tool("nvdisasm").parent), os.environ["PATH"]])
    command = [tool("cuobjdump"), option, "-arch", target, kernels.extension().__file__]
    text = subprocess.check_output(command, text=True, env={**os.environ, "PATH": path})
    _, *parts = re.split(r"Function(?: :)? (\w+)", text)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize("target", TARGETS)
def test_decoding_uses_async_copies_and_tensor_cores(target):
    decode = {name: code for name, code in functions(target, "-sass").items() if "decode" in name}
    assert len(decode) == 3 * 5  # dtypes and head sizes
    assert sum("Float16" in name for name in decode) == 2 * 5
    for name, code in decode.items():
        assert re.search(r"LDGSTS\S*\.128", code), name
        assert ("HMMA.16816" in code) == ("Float16" in name), name


@pytest.mark.parametrize("target", TARGETS)
def test_nothing_spills(target):
    usage = functions(target, "-res-usage")
    assert len(usage) == 3 * 5 + 3  # and a merge for each dtype
    for name, text in usage.items():
        assert " STACK:0 " in text and " LOCAL:0 " in text, name + text
