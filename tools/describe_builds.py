"""The half of compare_builds.py that runs on one commit's packages. It reads a request, and prints JSON."""

from __future__ import annotations

import hashlib
import io
import json
import re
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from amdcode import building
from hipfind.kernels.backends import cuda
from hipfind.kernels.build import Program
from hipfind.kernels.compiler import Compiler
from hipfind.kernels.device import Device, nvidia_target
from hipfind.kernels.errors import HipfindError
from hipfind.kernels.resources import read_resources
from hipfind.solvers.parse import parse_problems
from hipfind.solvers.registry import all_solvers, examples

_NVIDIA_DATA, _NVIDIA_ADDRESSES = ".nv.global.init", ".nv.constant4"


def _device(arch: str) -> Device:
    if found := re.fullmatch(r"sm(\d+)", arch):
        return Device(
            nvidia_target(int(found[1])), 132, "described", 2**37, 50 * 2**20, "none", cuda.compiler_version()
        )
    if not re.fullmatch(r"gfx\w{3,4}", arch):
        raise HipfindError(f"{arch!r} is no architecture, such as sm90 or gfx942")
    return building.described_device(arch)


@cache
def _nvidia_compiler(device: Device) -> Compiler:
    return Compiler(device, building.CACHE, jobs=1)


def _nvidia_tables(elf: Any) -> Iterator[bytes]:
    """NVRTC also stores every constant scalar, though the instructions have those built in or do not use them."""
    index = elf.get_section_index(_NVIDIA_DATA)
    for symbol in elf.get_section_by_name(".symtab").iter_symbols() if index else ():
        if symbol["st_shndx"] == index and symbol["st_size"] > 8:
            yield elf.get_section(index).data()[symbol["st_value"] :][: symbol["st_size"]]


def _built(program: Program, kernel: str, device: Device) -> dict[str, str]:
    """The digest covers the instructions and the constants. Names and notes differ even between equal builds.

    NVIDIA's kernels have sections of their own, so there it leaves out the program's other kernels.
    """
    is_amd = device.target.backend == "hip"
    code = building.build(program, device) if is_amd else _nvidia_compiler(device).submit(program).result().code
    elf: Any = ELFFile(io.BytesIO(code))
    digest, resources = hashlib.sha256(), read_resources(code)
    skipped = (_NVIDIA_DATA, _NVIDIA_ADDRESSES, *(f".{other}" for other in resources if other != kernel))
    for section in elf.iter_sections("SHT_PROGBITS"):
        if section["sh_flags"] & SH_FLAGS.SHF_ALLOC and not section.name.endswith(skipped):
            digest.update(section.data())
    digest.update(b"".join(sorted(_nvidia_tables(elf))))
    used = resources[kernel]
    return {
        "digest": digest.hexdigest(),
        "size": f"{used.registers} registers and {used.scratch_bytes} bytes of scratch",
    }


def _cases(device: Device, request: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    spellings, build = request["problems"], set(request["build"])
    for solver in (each for each in all_solvers() if re.search(request["solver"], each.id)):
        for problem in (each for line in spellings or examples(solver.operation) for each in parse_problems(line)):
            if (
                problem.operation != solver.operation
                or problem.unsupported()
                or solver.why_inapplicable(problem, device)
            ):
                continue
            for place, config in enumerate(solver.shortlist(problem, device)[: request["configs"]], 1):
                plan = solver.plan(problem, device, config)
                launches, codes = plan.invoker(problem, device).launches, []
                for step, launch in zip(plan.steps, launches, strict=True):
                    built = _built(step.program, step.kernel, device) if launch.code in build else {}
                    codes.append({"id": launch.code, **built})
                described = [launch.model_dump(mode="json", exclude={"code"}) for launch in launches]
                name = f"{device.target.arch} {solver.id} {problem.network_config} #{place}"
                yield name, {"config": dict(config), "launches": described, "codes": codes}


if __name__ == "__main__":
    request = json.load(sys.stdin)
    try:
        json.dump(dict(case for arch in request["archs"] for case in _cases(_device(arch), request)), sys.stdout)
    except HipfindError as error:
        sys.exit(str(error))
