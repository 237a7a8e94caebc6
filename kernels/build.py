"""From a kernel file and its build parameters to the one text that a compiler is given, and to that text's id."""

from __future__ import annotations

import hashlib
import math
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hipfind.kernels.device import Device, Target
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import Traced

SOURCE_ROOT = Path(__file__).parent / "src"
_PLATFORM = {"hip": "platform/amd.h", "cuda": "platform/nvidia.h", "cpu": "platform/cpu.h"}
_INCLUDE = re.compile(r'^#include "([\w./-]+)"[ \t]*$', re.MULTILINE)

BuildValue = bool | int | float | DType | tuple[float, ...]


@dataclass(frozen=True, init=False)
class BuildParams:
    """Compile-time parameters, each of which becomes a macro. No free text can pass through here.

    A tuple becomes a comma-separated list, for an initialiser such as `constexpr Shape shape{SHAPE}`.
    """

    defines: str

    def __init__(self, **values: BuildValue) -> None:
        for name in values:
            if not re.fullmatch(r"[A-Z][A-Z0-9_]*", name):
                raise ValueError(f"a build parameter's name must be an upper-case identifier, not {name!r}")
        lines = (f"#define {name} {_literal(value)}\n" for name, value in sorted(values.items()))
        object.__setattr__(self, "defines", "".join(lines))


def _literal(value: BuildValue | Traced) -> str:
    match value:
        case DType():
            return value.c_name
        case int():
            return f"{value:d}"
        case Traced():  # what is compiled in becomes a condition
            return f"{int(value):d}"
        case float() if math.isfinite(value):
            return value.hex()
        case tuple():
            return ", ".join(_literal(item) for item in value)
    raise TypeError(f"a build parameter must be a bool, an int, a finite float, a DType or a tuple, not {value!r}")


@dataclass(frozen=True)
class Program:
    """One compilation: a kernel file with its parameters. It can hold several kernels."""

    file: Path
    params: BuildParams

    def source(self, target: Target) -> str:
        platform, body = _texts(self.file, target)
        return platform + self.params.defines + body

    def code_id(self, device: Device) -> str:
        """Names the code object by source, parameters, target and compiler, so it is known before compiling."""
        parts = (source_hash(self.file, device.target), self.params.defines, device.target.arch, device.compiler)
        return hashlib.sha256("\0".join(parts).encode()).hexdigest()


@cache
def source_hash(file: Path, target: Target) -> str:
    """The hash of a kernel file with all that it includes on that target."""
    return hashlib.sha256("".join(_texts(file, target)).encode()).hexdigest()


@cache
def _texts(file: Path, target: Target) -> tuple[str, str]:
    """The platform header, which comes before the build parameters, and the kernel file, which comes after them."""
    facts = BuildParams(
        HF_AMD=target.backend == "hip",
        HF_NVIDIA=target.backend == "cuda",
        HF_CPU=target.backend == "cpu",
        HF_WAVE=target.wave_size,
        **{f"HF_MATRIX_{target.matrix.name}": True},
        **{f"HF_HAS_{feature.name}": True for feature in target.chip.features},
    )
    seen: set[Path] = set()
    return facts.defines + _inline(SOURCE_ROOT / _PLATFORM[target.backend], seen), _inline(file, seen)


def _inline(file: Path, seen: set[Path]) -> str:
    """A file with its `#include "name"` lines replaced, each header once. Names are looked up beside it first."""
    if file in seen:
        return ""
    seen.add(file)
    text = file.read_text(encoding="utf-8-sig")

    def header(match: re.Match[str]) -> str:
        beside = file.parent / match[1]
        line = text.count("\n", 0, match.end()) + 2
        return _inline(beside if beside.exists() else SOURCE_ROOT / match[1], seen) + f'\n#line {line} "{file.name}"'

    return f'#line 1 "{file.name}"\n' + _INCLUDE.sub(header, text)
