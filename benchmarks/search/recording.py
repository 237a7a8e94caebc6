"""The file of exhaustive timings: one line of JSON for each solver's whole space on one problem."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

from hipfind.kernels.device import Device, amd_target, nvidia_target
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.registry import solver_for

TIMINGS = Path(__file__).with_name("timings.jsonl")


@dataclass
class Recording:
    """It holds all that a search sees, so it can be replayed after the solver has changed."""

    network_config: str
    solver: str
    device: str
    compiler: str
    source_hash: str
    space: dict[str, list[int]]
    shortlist: list[int]
    """Places in `points`."""
    points: list[list[int]]
    """Each config that can be launched, as its values in the order of `space`."""
    estimates_us: list[float]
    times_us: list[float | None] = field(default_factory=list)
    """As far as it has been recorded. None for a trial that failed."""

    @property
    def is_complete(self) -> bool:
        return len(self.times_us) == len(self.points)

    @property
    def best_us(self) -> float:
        return min(filter(None, self.times_us))

    @cached_property
    def todays_estimates_us(self) -> list[float]:
        """The solver's own, which may have changed since the recording. They take the L2 cache to have 50 MiB."""
        arch, units = self.device.split(":")[:2]
        target = nvidia_target(int(arch[2:])) if arch.startswith("sm") else amd_target(arch)
        problem, device = parse_problem(self.network_config), Device(target, int(units), "", 2**36, 50 * 2**20, "", "")
        solver = solver_for(problem, self.solver)
        assert solver, f"there is no solver {self.solver}"
        return [solver.estimate_us(problem, device, self.config(place)) for place in range(len(self.points))]

    def is_of_same_code(self, other: Recording) -> bool:
        return (self.device, self.source_hash, self.points) == (other.device, other.source_hash, other.points)

    @cached_property
    def _places(self) -> dict[tuple[int, ...], int]:
        return {tuple(point): place for place, point in enumerate(self.points)}

    def place(self, config: Mapping[str, int]) -> int | None:
        return self._places.get(tuple(config[name] for name in self.space))

    def config(self, place: int) -> dict[str, int]:
        return dict(zip(self.space, self.points[place], strict=True))


def read(path: Path) -> list[Recording]:
    return [Recording(**json.loads(line)) for line in path.read_text().splitlines()]


def write(path: Path, recordings: list[Recording]) -> None:
    part = path.with_suffix(".part")
    part.write_text("".join(json.dumps(asdict(each), separators=(",", ":")) + "\n" for each in recordings))
    part.replace(path)
