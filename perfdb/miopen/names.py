"""The names of MIOpen's database files, which tell the device, the kind of database and the MIOpen version."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from hipfind.kernels.errors import HipfindError
from hipfind.solvers.spelling.compressed import ENDINGS
from hipfind.solvers.spelling.values import shown

Kind = Literal["find", "perf"]
Backend = Literal["HIP", "OpenCL"]

_ARCH = r"gfx(?:1[0-9a-f]{3}|[6-9][0-9a-f]{2})(?:_xnack)?"
_BASE = re.compile(
    rf"(?P<arch>{_ARCH})(?:_(?P<decimal>[1-9][0-9]{{0,2}})|(?P<hex>[1-9a-f][0-9a-f]{{1,2}}))(?![0-9a-z])"
)
_DEVICE = re.compile(rf"({_ARCH}):([1-9][0-9]{{0,2}})(?::[\w-]*)?")
_VERSION = re.compile(r"([0-9]{1,3})[._]([0-9]{1,3})[._]([0-9]{1,3})(?:[._+-]([A-Za-z0-9_.+-]{0,100}))?")
_BACKEND_AND_VERSION = re.compile(r"(?:\.(HIP|OpenCL))?(?:\.((?:[0-9]{1,3}_){3}[A-Za-z0-9_.+-]{0,100}))?")
_ENDINGS: dict[str, tuple[Kind, bool]] = {
    "ufdb.txt": ("find", True),
    "fdb.txt": ("find", False),
    "udb.txt": ("perf", True),
    "cd.updb.txt": ("perf", True),
    "udb": ("perf", True),
    "db.txt": ("perf", False),
    "cd.pdb.txt": ("perf", False),
    "db": ("perf", False),
}
"""Each ending's kind, and whether it is a user's database rather than the system's."""
_ENDING = re.compile(rf"\.({'|'.join(map(re.escape, _ENDINGS))})$", re.IGNORECASE)
_PACKING = re.compile(rf"(?:{'|'.join(map(re.escape, ENDINGS))})$", re.IGNORECASE)
_COPY_NUMBER = re.compile(r" ?\([0-9]+\)(?=\.|$)")
_MOST_DECIMAL_UNITS = 64
_RADEON = re.compile(r"gfx1(?:[01]..|20.)")
"""HIP counts their work-group processors, each of which is two compute units, and so does a device's name."""
_MOST_PROCESSORS = {"gfx1100": 48, "gfx1101": 30, "gfx1102": 16, "gfx1151": 20, "gfx1200": 16, "gfx1201": 32}
"""The architectures whose files MIOpen has renamed, with the work-group processors of their largest chips."""


class MiopenError(HipfindError):
    """One of MIOpen's databases cannot be read, written or asked."""


class FileName(NamedTuple):
    """What a file's name tells. None stands for what it does not."""

    device: str | None
    kind: Kind | None
    user: bool
    backend: str | None
    version: str | None
    prefix: str
    """What someone has put before MIOpen's own name, such as the name of a machine."""
    base: str | None
    """The part that tells the device."""

    @classmethod
    def read(cls, name: str) -> FileName:
        name = unpacked_name(_COPY_NUMBER.sub("", name))  # a browser's second download
        ending = _ENDING.search(name)
        kind, user = _ENDINGS[ending[1].lower()] if ending else (None, True)
        stem = name[: ending.start()] if ending else name
        base = _BASE.search(stem)
        if not base:
            return cls(None, kind, user, None, None, "", None)
        rest = _BACKEND_AND_VERSION.search(stem, base.end())
        backend, version = rest.groups() if rest else (None, None)
        return cls(_device_of(base), kind, user, backend, version, stem[: base.start()].strip("._- "), base[0])


def unpacked_name(name: str) -> str:
    return _PACKING.sub("", name)


def is_database_name(name: str) -> bool:
    """Whether a file in a folder is one to import, as against a lock, a kernel cache or anything else."""
    if name.startswith(".") or "batchnorm_" in name:  # macOS puts a ._NAME beside each file that it copies
        return False
    return FileName.read(name).kind is not None and ("gfx" in name or name.startswith("miopen"))


def _device_of(base: re.Match[str]) -> str:
    if base["decimal"]:
        return _device(base["arch"], int(base["decimal"]))
    return _device(base["arch"], int(base["hex"], 16), counts_units=_RADEON.fullmatch(base["arch"]) is not None)


def _device(arch: str, count: int, counts_units: bool = False) -> str:
    """A count that no chip has of work-group processors is one of compute units too."""
    halve = count % 2 == 0 and (counts_units or count > _MOST_PROCESSORS.get(arch, count))
    return f"{arch}:{count // 2 if halve else count}"


def device_name(text: str) -> str:
    """The short name of an AMD device that is given as gfx942:304, with or without a model, or as gfx942130."""
    if base := _BASE.fullmatch(text):
        return _device_of(base)
    if named := _DEVICE.fullmatch(text):
        return _device(named[1], int(named[2]))
    raise MiopenError(f"MIOpen's databases are for an AMD device such as gfx942:304, not {shown(text)}")


def base_names(device: str) -> list[str]:
    """How the names of a device's files start. A Radeon may have a second form, which newer releases use."""
    arch, count = device.split(":")
    first = f"{arch}_{count}" if int(count) <= _MOST_DECIMAL_UNITS else f"{arch}{int(count):x}"
    return [first, f"{arch}{2 * int(count):x}"] if arch in _MOST_PROCESSORS else [first]


def version_name(text: str) -> str:
    """A version as file names have it (3_5_2_9d056e8e328), from that or from the dotted form that MIOpen logs."""
    match = _VERSION.fullmatch(text)
    if not match:
        raise MiopenError(f"expected an MIOpen version such as 3.5.2.9d056e8e328 or 3_3_0_, not {shown(text)}")
    return "_".join(part or "" for part in match.groups())


def version_number(version: str) -> tuple[int, ...]:
    """Major, minor and patch, for comparing. Empty for no version."""
    return tuple(int(part) for part in version.split("_")[:3] if part.isdecimal())
