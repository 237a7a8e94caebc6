"""What each GPU architecture can do, and how fast. Solvers read it through `Target.chip`.

Rates are for one compute unit as HIP counts them, which on RDNA is a work-group processor. AMD's are the published
peaks of the architecture's largest card, and were not measured. They shape estimates, and are never shown as times.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import cache


class Feature(Flag):
    """Instructions that only some architectures have. A kernel sees each as a macro, such as HF_HAS_ASYNC_COPY."""

    NONE = 0
    ASYNC_COPY = auto()
    """Copies from global memory to LDS that take no registers."""
    TRANSPOSING_READ = auto()
    """A read of a 16-bit fragment from LDS that transposes it."""
    BUFFER_LOAD = auto()
    """Loads that give zeros for an offset out of range, and so need no branch."""
    DIRECT_LOAD = auto()
    """Buffer loads that go straight to LDS, of `Chip.direct_load_bytes` for each lane."""
    PACKED_FP32 = auto()
    """Two fp32 multiply-adds in one instruction."""
    MATRIX_FP32 = auto()
    """Matrix instructions in full fp32."""
    MATRIX_TF32 = auto()
    TMA = auto()
    """Hopper's tensor memory accelerator, with the rest of platform/tma.h. Solvers ask `Device.uses_tma`."""
    DOT_FP16 = auto()
    """Two fp16 products and an fp32 sum in one vector instruction. It is used where there are no matrix cores."""
    FLUSHING_FP16 = auto()
    """Matrix instructions that read fp16 values below 2^-14 as zero, as most of an unscaled gradient is."""


@dataclass(frozen=True)
class Chip:
    features: Feature
    cycles_per_us: float
    memory_bytes_per_cycle: float
    """One compute unit's share of the memory's bandwidth."""
    vector_macs_per_cycle: float
    half_macs_per_cycle: float
    """For 16-bit types, on the matrix cores or else with DOT_FP16. TF32 runs at half of it."""
    fp32_macs_per_cycle: float = 0
    """On the matrix cores, with MATRIX_FP32."""
    lds_bytes_per_cycle: float = 128
    load_bytes_per_cycle: float = 64
    latency_cycles: int = 800
    """Of a load from memory. AMD publishes none, so theirs is an assumption."""
    direct_load_bytes: int = 4
    lds_banks: int = 32
    lds_overhead_bytes: int = 0
    """What each block takes of a compute unit's LDS beyond what it asks for."""
    waves_per_cu: int = 32
    blocks_per_cu: int = 32
    dies: int = 1
    """Of the whole card. Each has its own L2 cache, and consecutive blocks go to different ones."""
    units_per_die: int = 0
    """The most compute units on a die, where there are several."""


SIMDS_PER_CU = 4

_CDNA = Feature.BUFFER_LOAD | Feature.MATRIX_FP32
_CDNA2 = Chip(_CDNA | Feature.PACKED_FP32 | Feature.DIRECT_LOAD, 1700, 9.3, 128, 512, 128)
_CDNA3 = replace(_CDNA2, cycles_per_us=2100, memory_bytes_per_cycle=8.3, half_macs_per_cycle=1024, dies=8)


def _rdna(cycles_per_us: float, memory_bytes_per_cycle: float, vector_macs: float, half_macs: float) -> Chip:
    rates = (cycles_per_us, memory_bytes_per_cycle, vector_macs, half_macs)
    features = Feature.BUFFER_LOAD | Feature.DOT_FP16
    return Chip(features, *rates, lds_bytes_per_cycle=256, load_bytes_per_cycle=128, waves_per_cu=64)


_AMD = {
    "gfx908": Chip(_CDNA, 1502, 6.8, 64, 512, 128, waves_per_cu=40),  # MI100
    "gfx90a": replace(_CDNA2, features=_CDNA2.features | Feature.FLUSHING_FP16),  # MI210
    "gfx942": replace(_CDNA3, features=_CDNA3.features | Feature.MATRIX_TF32, units_per_die=38),  # MI300X
    "gfx950": replace(  # MI355X
        _CDNA3,
        features=_CDNA3.features | Feature.TRANSPOSING_READ,
        cycles_per_us=2400,
        memory_bytes_per_cycle=13.0,
        half_macs_per_cycle=2048,
        lds_bytes_per_cycle=256,
        direct_load_bytes=16,
        lds_banks=64,
        units_per_die=32,
    ),
    "gfx1030": _rdna(2250, 5.7, 128, 256),  # RX 6900 XT
    "gfx1100": _rdna(2500, 8.0, 256, 512),  # RX 7900 XTX
    "gfx1101": _rdna(2430, 8.6, 256, 512),  # RX 7800 XT
    "gfx1102": _rdna(2655, 6.8, 256, 512),  # RX 7600
    "gfx1150": _rdna(2900, 5.2, 256, 512),  # Radeon 890M
    "gfx1151": _rdna(2900, 4.4, 256, 512),  # Radeon 8060S
    "gfx1200": _rdna(3130, 6.4, 256, 1024),  # RX 9060 XT
    "gfx1201": _rdna(2970, 6.7, 256, 1024),  # RX 9070 XT
}
_RELATIVES = {"gfx103": "gfx1030", "gfx110": "gfx1102", "gfx115": "gfx1150", "gfx120": "gfx1200"}
_OTHER_AMD = Chip(Feature.NONE, 1800, 16, 128, 128)

# Fitted to trials on an H100. The matrix rate is that of single waves: a group of four is faster.
_NVIDIA = Chip(
    Feature.ASYNC_COPY | Feature.TRANSPOSING_READ | Feature.MATRIX_TF32,
    cycles_per_us=1800,
    memory_bytes_per_cycle=16,
    vector_macs_per_cycle=128,
    half_macs_per_cycle=1280,
    lds_bytes_per_cycle=200,
    load_bytes_per_cycle=84,
    latency_cycles=1220,
    lds_overhead_bytes=1024,
    waves_per_cu=64,
)


@cache
def chip_of(arch: str) -> Chip:
    """An architecture that is not listed gets a close relative's entry, or else one with no features."""
    if arch == "sm90":
        return replace(_NVIDIA, features=_NVIDIA.features | Feature.TMA)
    if found := re.fullmatch(r"sm(\d+)", arch):
        return _NVIDIA if int(found[1]) >= 80 else replace(_NVIDIA, features=Feature.NONE, half_macs_per_cycle=128)
    return _AMD.get(arch) or _AMD.get(_RELATIVES.get(arch[:-1], ""), _OTHER_AMD)
