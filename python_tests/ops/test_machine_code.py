"""What nvcc made of the kernels, read from the installed extension. It needs no GPU."""

import functools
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


@functools.cache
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
    assert len(decode) == 3 * 3  # dtypes and head sizes
    assert sum("Float16" in name for name in decode) == 2 * 3
    for name, code in decode.items():
        assert re.search(r"LDGSTS\S*\.128", code), name
        assert ("HMMA.16816" in code) == ("Float16" in name), name


def loops(code):
    """The instructions from each backward branch's target to that branch."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,})\*/\s+(.*?);", code)]
    for end, text in lines:
        if branch := re.search(r"BRA.*0x(\w+)", text):
            yield [text for at, text in lines if int(branch[1], 16) <= at <= end]


@pytest.mark.parametrize("target", TARGETS)
def test_the_main_loop_is_short(target):
    """It is the shortest loop that holds all of a tile's products and copies."""
    counts = {}
    for name, code in functions(target, "-sass").items():
        if size := re.search(r"decode.*Float16ELi(\d+)E", name):
            whole = {"HMMA": int(size[1]) // 4, "LDGSTS": int(size[1]) // 8}
            counts[name] = min(
                len(loop)
                for loop in loops(code)
                if all(sum(word in x for x in loop) == n for word, n in whole.items())
            )
    assert len(counts) == 2 * 3 and max(counts.values()) <= 400, counts


def test_the_default_build_has_code_for_each_generation():
    if "CUDAARCHS" in os.environ or not re.match(r"nvcc 1[3-9]", BUILD):
        pytest.skip("the targets were chosen, or nvcc is old")
    assert TARGETS == ["sm_80", "sm_90", "sm_100", "sm_120"]


@pytest.mark.parametrize("target", TARGETS)
def test_nothing_spills(target):
    usage = functions(target, "-res-usage")
    assert len(usage) == 3 * 3 + 3  # and a merge for each dtype
    for name, text in usage.items():
        assert " STACK:0 " in text and " LOCAL:0 " in text, name + text
