"""What code is built for (a target) and what a timing holds for (a device). Plain values: nothing here opens a GPU."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal

from hipfind.kernels.chips import Chip, Feature, chip_of

BackendName = Literal["hip", "cuda", "cpu"]
KIB = 1024
_TMA_OFF = " without TMA"


class Matrix(StrEnum):
    """A family of matrix instructions. Each has its own lane layout in the platform header."""

    NONE = "none"
    MFMA = "mfma"
    WMMA_GFX11 = "wmma_gfx11"
    WMMA_GFX12 = "wmma_gfx12"
    MMA = "mma"


@dataclass(frozen=True)
class Target:
    backend: BackendName
    arch: str
    wave_size: int
    matrix: Matrix
    lds_bytes: int
    """The most LDS that one block may use."""
    lds_bytes_per_cu: int
    registers_per_thread: int
    """The most 32-bit vector registers that one thread may use, accumulators included."""
    registers_per_cu: int
    max_block: int = 1024

    @property
    def max_grid(self) -> tuple[int, int, int]:
        return (2**31 - 1, 65535, 65535)

    @property
    def chip(self) -> Chip:
        """The architecture's rates and features. A cpu target has those of the GPU whose form it takes."""
        return chip_of(CPU_FORMS[0] if self.arch == "cpu" else self.arch.removeprefix("cpu-"))

    def has(self, feature: Feature) -> bool:
        return feature in self.chip.features

    @property
    def has_group_product(self) -> bool:
        """Whether four waves that share an operand multiply as one, as in the platform's matrix_group.h."""
        return self.arch == "sm90"

    def launch_fault(self, grid: tuple[int, int, int], block: tuple[int, int, int], lds_bytes: int) -> str | None:
        """Why such a launch cannot run on this target, or None."""
        if block[0] * block[1] * block[2] > self.max_block:
            return f"a block of {block} passes the limit of {self.max_block} threads"
        if lds_bytes > self.lds_bytes:
            return f"{lds_bytes} bytes of LDS pass the limit of {self.lds_bytes}"
        if any(not 1 <= blocks <= limit for blocks, limit in zip(grid, self.max_grid, strict=True)):
            return f"a grid of {grid} is outside the limit of {self.max_grid} blocks"
        # AMD's dispatch packet counts threads, not blocks, in 32 bits.
        if "gfx" in self.arch and any(blocks * threads >= 2**32 for blocks, threads in zip(grid, block, strict=True)):
            return f"a grid of {grid} blocks of {block} passes the limit of 2^32 threads per dimension"
        return None


def amd_target(arch: str) -> Target:
    """The target for an AMD architecture. One that is not known gets no matrix instructions."""
    if arch == "gfx908":  # its accumulators are a second file of 256 registers, which nothing else can use
        return Target("hip", arch, 64, Matrix.MFMA, 64 * KIB, 64 * KIB, 256, 64 * KIB)
    if arch in ("gfx90a", "gfx942", "gfx950"):
        lds = (160 if arch == "gfx950" else 64) * KIB
        return Target("hip", arch, 64, Matrix.MFMA, lds, lds, 512, 128 * KIB)
    if not re.fullmatch(r"gfx1\w{3}", arch):
        return Target("hip", arch, 64, Matrix.NONE, 64 * KIB, 64 * KIB, 256, 64 * KIB)
    # On RDNA, HIP's unit is the work-group processor: two compute units that share their LDS.
    matrix = {"gfx11": Matrix.WMMA_GFX11, "gfx120": Matrix.WMMA_GFX12}
    family = next((kind for prefix, kind in matrix.items() if arch.startswith(prefix)), Matrix.NONE)
    registers = (192 if arch in ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201") else 128) * KIB
    return Target("hip", arch, 32, family, 64 * KIB, 128 * KIB, 256, registers)


def nvidia_target(capability: int, lds_bytes: int = 227 * KIB) -> Target:
    """The target for a compute capability (90 for Hopper), given the most shared memory that a block may ask for."""
    matrix = Matrix.MMA if capability >= 80 else Matrix.NONE
    return Target("cuda", f"sm{capability}", 32, matrix, lds_bytes, lds_bytes + KIB, 255, 64 * KIB)


AMD_ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201")
"""The main AMD targets: one for each instruction set with matrix instructions in wide use."""
MORE_AMD_ARCHS = ("gfx908", "gfx1101", "gfx1102", "gfx1150", "gfx1200")
"""The other AMD targets that are built and tested."""
CPU_FORMS = ("gfx942", "gfx1100", "gfx1201", "sm90")
"""One architecture of each GPU family. The first is the plain cpu device's form."""


def cpu_target(form: str = CPU_FORMS[0]) -> Target:
    """The cpu back end with a GPU architecture's wave size, limits and matrix lane layout."""
    gpu = nvidia_target(int(form[2:])) if form.startswith("sm") else amd_target(form)
    return replace(gpu, backend="cpu", arch="cpu" if form == CPU_FORMS[0] else f"cpu-{form}")


@dataclass(frozen=True)
class Device:
    target: Target
    compute_units: int
    model: str
    memory_bytes: int
    l2_bytes: int
    driver: str
    compiler: str
    """The compiler's name and version. It is part of every code id."""
    chip_id: str = ""
    """An AMD GPU's PCI device id, such as 74a1. Unlike its model's name, it does not depend on installed files."""

    @property
    def name(self) -> str:
        """The short name, such as gfx942:304. Two models can share it."""
        return f"{self.target.arch}:{self.compute_units}"

    @property
    def id(self) -> str:
        """The short name with the chip id appended, or else the model. Timings are stored under this."""
        return f"{self.name}:pci-{self.chip_id}" if self.chip_id else self.model_id

    @property
    def model_id(self) -> str:
        """The short name with the model appended."""
        return f"{self.name}:{re.sub(r'[^a-z0-9]+', '-', self.model.lower()).strip('-')}"

    @property
    def dies(self) -> int:
        """How many dies share the blocks of a launch. A smaller model, or a partition of a card, has fewer."""
        chip, units = self.target.chip, self.compute_units
        counts = (count for count in range(1, chip.dies) if units % count == 0 and units <= count * chip.units_per_die)
        return next(counts, chip.dies) if self.is_gpu else chip.dies

    @property
    def uses_tma(self) -> bool:
        return self.target.has(Feature.TMA) and not self.model.endswith(_TMA_OFF)

    def without_tma(self) -> Device:
        """This device with its TMA turned off. It counts as another model, so that its results are stored apart."""
        return replace(self, model=self.model + _TMA_OFF) if self.uses_tma else self

    @property
    def is_gpu(self) -> bool:
        return self.target.backend != "cpu"
