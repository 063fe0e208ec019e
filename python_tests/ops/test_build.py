"""The install goes on with whatever can be built."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILT = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "python_tests")
USE = """
import torch, lapa2_ext
from lapa2_ext.cli.main import main
x, spans = torch.ones(1, 1, 1, 8), torch.zeros(1, 0, 2, dtype=torch.int32)
print(lapa2_ext.biased_attention(x, x, x, spans=spans, bias=torch.zeros(1, 0)).sum().item())
main()
"""


def configure(folder, *options, **settings):
    command = ["cmake", "-S", ROOT, "-B", folder / "build", "-DLAPA2_TESTS=OFF", *options]
    inherited = {x: y for x, y in os.environ.items() if not x.startswith("CUDA")}
    done = subprocess.run(command, env=inherited | settings, capture_output=True, text=True)
    assert not done.returncode and "Building without the CUDA kernels" in done.stdout
    return " ".join(done.stderr.split())


def unusable_nvcc(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "nvcc").write_text("#!/bin/sh\necho 'unsupported GNU version' >&2\nexit 1\n")
    (folder / "nvcc").chmod(0o755)
    return str(folder / "nvcc")


def test_an_unusable_nvcc_costs_only_a_warning(tmp_path):
    assert "unsupported GNU version" in configure(tmp_path, CUDACXX=unusable_nvcc(tmp_path))


def test_so_does_a_card_that_is_too_old(tmp_path):
    said = configure(tmp_path, CUDACXX=unusable_nvcc(tmp_path), CUDAARCHS="70;75-real")
    assert "need compute capability 8.0" in said


def test_the_nvcc_from_pip_is_found(tmp_path):
    venv.create(tmp_path / "env")
    nvcc = unusable_nvcc(next(tmp_path.glob("env/lib/*/site-packages")) / "nvidia/cu13/bin")
    assert nvcc in configure(tmp_path, f"-DPython_EXECUTABLE={tmp_path}/env/bin/python")


def test_a_failed_build_leaves_no_older_extension_in_use(tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=BUILT)
    (older := source / f"lapa2_ext/_C{sysconfig.get_config_var('EXT_SUFFIX')}").touch()
    settings = {"CXX": str(tmp_path / "missing"), "LAPA2_REQUIRE_KERNELS": "0"}
    command = [sys.executable, "setup.py", "build_ext", "--inplace"]
    subprocess.run(command, env=os.environ | settings, cwd=source, check=True)
    assert not older.exists()


@pytest.mark.parametrize("is_required", ["0", "1"])
def test_without_a_compiler(tmp_path, is_required):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=BUILT)
    settings = {"CXX": str(tmp_path / "missing"), "LAPA2_REQUIRE_KERNELS": is_required}
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
    built = subprocess.run(command, env=os.environ | settings, capture_output=True)
    assert bool(built.returncode) == (is_required == "1")
    if is_required == "1":
        return
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(tmp_path / "site")
    # Without `site`, the editable install cannot lend its extension.
    others = [x for x in sys.path if x.endswith("site-packages")]
    settings = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *others])}
    command = [sys.executable, "-S", "-c", USE, "doctor"]
    used = subprocess.run(
        command, env=os.environ | settings, cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert used.stdout.startswith("8.0") and "backend     PyTorch, because" in used.stdout
    assert all("with GCC or Clang, `pip install" in x for x in (used.stdout, used.stderr))
