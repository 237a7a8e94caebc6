"""An editable install finds every file, so only a test notices one that a wheel would lack."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_file_of_a_package_is_python_or_declared_as_data():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    data, in_image = setuptools["package-data"], (ROOT / ".dockerignore").read_text().splitlines()
    for package, name in setuptools["package-dir"].items():
        folder = ROOT / name
        patterns = ["**/*.py", "**/__pycache__/*", "**/.*", *data["*"], *data.get(package, ())]
        declared = {file for pattern in patterns for file in folder.glob(pattern)}
        declared |= set(folder.glob("runtime/lib/*"))  # setup.py builds these, and .ci/wheel checks them
        assert {file for file in folder.rglob("*") if file.is_file()} - declared == set()
        assert f"!{name}" in in_image
