"""Builds lapa2_ext._C with CMake and ninja. Sources and flags are listed in CMakeLists.txt."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        configure = [
            *(
                "cmake",
                "--fresh",
                "-G",
                "Ninja",
                "-S",
                Path(__file__).parent,
                "-B",
                self.build_temp,
            ),
            "-DLAPA2_EXTENSION=ON",
            "-DLAPA2_TESTS=OFF",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={target.parent}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        # cmake and ninja from PyPI lie beside Python, also in an environment that is not activated.
        path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        for command in (configure, ["cmake", "--build", self.build_temp, "--target", "_C"]):
            subprocess.run(command, check=True, env={**os.environ, "PATH": path})


setup(ext_modules=[Extension("lapa2_ext._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
