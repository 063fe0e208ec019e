"""Builds lapa2_ext._C with CMake and ninja. Sources and flags are listed in CMakeLists.txt.

The package runs without the extension, so the install goes on with whatever can be built, unless
LAPA2_REQUIRE_KERNELS=1 is set.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

IS_REQUIRED = os.environ.get("LAPA2_REQUIRE_KERNELS") == "1"


class CMakeBuild(build_ext):
    def run(self) -> None:
        for ext in self.extensions:  # an earlier build must not stand in for one that fails
            Path(self.get_ext_fullpath(ext.name)).unlink(missing_ok=True)
        super().run()

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        attempts = [[]] if IS_REQUIRED else [[], ["-DLAPA2_CUDA=OFF"]]
        for options in attempts:
            try:
                return self._build(target.parent, options)
            except (OSError, subprocess.CalledProcessError) as error:
                self.warn(f"the build failed: {error}")
        raise CompileError("no kernel could be built; `lapa2 doctor` shows what runs in its place")

    def _build(self, folder: Path, options: list[str]) -> None:
        source, build = Path(__file__).parent, self.build_temp
        configure = [
            *("cmake", "--fresh", "-G", "Ninja", "-S", source, "-B", build),
            "-DLAPA2_EXTENSION=ON",
            "-DLAPA2_TESTS=OFF",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={folder}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
            *options,
        ]
        # cmake and ninja from PyPI lie beside Python, also in an environment that is not activated.
        path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        for command in (configure, ["cmake", "--build", build, "--target", "_C"]):
            subprocess.run(command, check=True, env={**os.environ, "PATH": path})


setup(
    ext_modules=[Extension("lapa2_ext._C", sources=[], optional=not IS_REQUIRED)],
    cmdclass={"build_ext": CMakeBuild},
)
