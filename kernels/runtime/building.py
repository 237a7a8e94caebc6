"""Building the launcher's library. `setup.py` runs this file too, so it imports nothing of hipfind."""

from __future__ import annotations

import hashlib
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

SOURCE_FOLDER = Path(__file__).parent
LIBRARY_NAME = "hipfind.dll" if sys.platform == "win32" else "libhipfind.so"
_HEADER_NAME, _STAMP_NAME = "hipfind.h", "source.sha256"
_FLAGS = ["-std=c++17", "-DHIPFIND_BUILDING", "-fvisibility=hidden", "-fno-strict-aliasing"]
_SYSTEM_FLAGS = ["-static"] if sys.platform == "win32" else ["-ldl", "-pthread"]
_LIBRARY_FLAGS = ["-O1", "-shared", "-s", "-fPIC", "-fno-semantic-interposition", f"-Wl,-soname,{LIBRARY_NAME}"]
"""It calls its own functions directly, since an exported model may bring another version into the same process."""


class LibraryBuildError(Exception):
    """The message says what is missing, or holds the compiler's log."""


def source_digest() -> str:
    files = sorted(file for file in SOURCE_FOLDER.iterdir() if file.suffix in (".h", ".hpp", ".cpp"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def is_current(folder: Path) -> bool:
    """Whether the folder holds a library that was built from this source."""
    with suppress(OSError):
        return (folder / _STAMP_NAME).read_text() == source_digest() and (folder / LIBRARY_NAME).exists()
    return False


def build_library(folder: Path) -> None:
    """The folder gets a copy of hipfind.h too, so that a program's include path need not hold the private headers.

    Processes may do this at the same time, and while others use the library that it replaces.
    """
    import tempfile

    digest = source_digest()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        compile_source(Path(scratch, LIBRARY_NAME), _LIBRARY_FLAGS)
        Path(scratch, _STAMP_NAME).write_text(digest)
        Path(scratch, _HEADER_NAME).write_bytes((SOURCE_FOLDER / _HEADER_NAME).read_bytes())
        for name in (LIBRARY_NAME, _HEADER_NAME, _STAMP_NAME):
            Path(scratch, name).replace(folder / name)


def compile_source(output: Path, flags: list[str]) -> None:
    """Compiles all the files as one unit, which reads the standard headers only once."""
    import shlex
    import shutil
    import subprocess

    named = os.environ.get("CXX") or next(filter(shutil.which, ("g++", "clang++")), "c++")
    compiler = [named] if shutil.which(named) else shlex.split(named) or ["c++"]
    if not shutil.which(compiler[0]):
        raise LibraryBuildError("there is no C++ compiler: install g++ or clang++, or name one in CXX")
    if not ((parser := find_spec("nlohmann_json")) and parser.origin):
        raise LibraryBuildError("the JSON parser's headers are missing: pip install nlohmann-json")
    folders = [f"-I{SOURCE_FOLDER}", "-isystem", str(Path(parser.origin).with_name("include"))]
    unit = "".join(f'#include "{file.name}"\n' for file in sorted(SOURCE_FOLDER.glob("*.cpp")))
    command = [*compiler, *_FLAGS, *folders, *flags, "-x", "c++", "-", "-o", str(output), *_SYSTEM_FLAGS]
    done = subprocess.run(command, input=unit, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise LibraryBuildError(done.stderr or "the C++ compiler was stopped")
