"""An nvcc that cannot be used must not stop the install."""

import os
import subprocess
from pathlib import Path


def test_an_unusable_nvcc_costs_only_a_warning(tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'unsupported GNU version' >&2\nexit 1\n")
    nvcc.chmod(0o755)
    command = ["cmake", "-S", Path(__file__).parents[2], "-B", tmp_path, "-DLAPA2_TESTS=OFF"]
    environment = os.environ | {"CUDACXX": str(nvcc)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "unsupported GNU version" in done.stderr
    assert "Building without the CUDA kernels" in done.stdout
