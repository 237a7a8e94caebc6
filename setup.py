"""Builds the native launcher along with the package. Everything else is in pyproject.toml."""

import runpy
from importlib.metadata import files
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

RUNTIME = Path(__file__).absolute().parent / "kernels" / "runtime"


class BuildWithLauncher(build_py):
    def run(self) -> None:
        super().run()
        building = runpy.run_path(str(RUNTIME / "building.py"))
        folder = (RUNTIME if self.editable_mode else Path(self.build_lib, "hipfind", "kernels", "runtime")) / "lib"
        if not building["is_current"](folder):
            building["build_library"](folder)
        # The library holds the JSON parser's code, so its licence goes along.
        licence = next(file for file in files("nlohmann-json") if file.name.startswith("LICENSE"))
        (folder / "LICENSE.nlohmann-json").write_bytes(licence.read_binary())


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    """The launcher does not link to Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(distclass=PlatformDistribution, cmdclass={"build_py": BuildWithLauncher, "bdist_wheel": WheelForAnyPython})
