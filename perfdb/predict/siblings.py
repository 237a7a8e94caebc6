"""Which devices are alike enough for one's results to predict another's."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from math import log

_FAMILIES = (r"gfx9(0[8a]|[4-9].)", r"gfx[6-9]..", r"gfx1...", r"sm\d+")
"""CDNA, GCN, RDNA and NVIDIA. The first match counts. A cpu has no siblings."""
_GPU = re.compile(r"((?:gfx|sm)([0-9a-f]+))(?:_xnack)?:([1-9][0-9]*)")


def siblings(device: str, others: Iterable[str]) -> list[str]:
    """Those of the other devices in its family, by nearest architecture and then nearest count of compute units.

    Devices are named by their keys. The device itself is left out.
    """
    if not (mine := _place(device)):
        return []
    places = {other: place for other in others if other != device and (place := _place(other)) and place[0] == mine[0]}
    return sorted(places, key=lambda it: (abs(places[it][1] - mine[1]), abs(log(places[it][2] / mine[2])), it))


def teachers(device: str, sizes: Mapping[str, int], enough: int) -> list[str]:
    """The devices to learn from, given how much data each has: itself, then its siblings, those with enough first."""
    known = [name for name in (device, *siblings(device, sizes)) if sizes.get(name)]
    return sorted(known, key=lambda name: sizes[name] < enough)


def _place(device: str) -> tuple[str, int, int] | None:
    """The family, the architecture's number and the compute units."""
    match = _GPU.match(device)
    family = next((family for family in _FAMILIES if re.fullmatch(family, match[1])), None) if match else None
    return (family, int(match[2], 16), int(match[3])) if match and family else None
